//! Polls the hooks of a `WebhookConfiguration`, and turns their verdicts into conditions.

use std::{convert::Infallible, future::pending, time::Duration};

use futures::future::{join, join_all};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;
use tracing::warn;

use crate::{
    api::{
        GameServer, Key, Object, WebhookConfiguration,
        names::{annotation, condition::UP_TO_DATE},
        server::Constraint,
        webhook::{Hook, HookType, RequestPolicy},
    },
    cluster::{Cluster, backoff},
    sidecar::{intent::Intent, state::Sidecar},
    webhook,
};

#[derive(Deserialize)]
struct Verdict {
    #[serde(default)]
    allowed: bool,
}

/// Each run of the game starts afresh: the configuration is read again, and readiness comes first.
pub async fn run(sidecar: &Sidecar, cluster: &Cluster) -> Infallible {
    let subject = |server: &GameServer| {
        server.status().process.clone().zip(server.annotation(annotation::WEBHOOK_CONFIG).map(String::from))
    };
    loop {
        let (server, (process, name)) =
            sidecar.until(|ledger| Some((ledger.stored().clone(), subject(ledger.stored())?))).await;
        let config = Key::new(server.ns(), &name);
        let current = Some((process, name));
        let has_changed = sidecar.until(|ledger| (subject(ledger.stored()) != current).then_some(()));
        let poll = async {
            let hooks = Hooks { sidecar, all: load(cluster, &config).await, server: &server };
            join(hooks.call_all(HookType::Readiness, &[]), hooks.follow_constraints()).await
        };
        tokio::select! {
            () = has_changed => {}
            ((), never) = poll => match never {},
        }
    }
}

async fn load(cluster: &Cluster, key: &Key) -> Vec<Hook> {
    for failures in 1.. {
        match cluster.get::<WebhookConfiguration>(key).await {
            Ok(Some(config)) => return config.spec.webhooks,
            Ok(None) => warn!(config = %key, "the WebhookConfiguration does not exist yet"),
            Err(fault) => warn!(config = %key, %fault, "cannot read the WebhookConfiguration"),
        }
        sleep(backoff(failures, Duration::from_secs(10))).await;
    }
    pending().await
}

struct Hooks<'a> {
    sidecar: &'a Sidecar,
    server: &'a GameServer,
    all: Vec<Hook>,
}

impl Hooks<'_> {
    async fn follow_constraints(&self) -> Infallible {
        let other_than = async |known: &[Constraint]| {
            let is_news = |constraints: &&Vec<_>| *constraints != known;
            self.sidecar.until(|ledger| Some(&ledger.stored().spec.constraints).filter(is_news).cloned()).await
        };
        let mut constraints = Vec::new();
        loop {
            let act = async {
                join_all(self.of(HookType::Constraint).map(|hook| self.call_until_heard(hook, &constraints))).await;
                let repeating =
                    self.of(HookType::Constraint).filter(|hook| hook.request_policy == RequestPolicy::Always);
                let repeat = repeating.map(async |hook| {
                    sleep(period(hook)).await;
                    self.poll(hook, &constraints).await;
                });
                join(join_all(repeat), self.call_all(HookType::Deletable, &[])).await;
                pending().await
            };
            constraints = tokio::select! {
                news = other_than(&constraints) => news,
                never = act, if !constraints.is_empty() => never,
            };
        }
    }

    fn of(&self, r#type: HookType) -> impl Iterator<Item = &Hook> {
        self.all.iter().filter(move |hook| hook.r#type == r#type)
    }

    async fn call_all(&self, r#type: HookType, constraints: &[Constraint]) {
        join_all(self.of(r#type).map(|hook| self.poll(hook, constraints))).await;
    }

    async fn poll(&self, hook: &Hook, constraints: &[Constraint]) {
        loop {
            let allowed = self.call_until_heard(hook, constraints).await;
            if hook.r#type != HookType::Constraint {
                match self.record(hook, allowed).await {
                    Ok(()) if allowed && hook.request_policy == RequestPolicy::Once => return,
                    Ok(()) => {}
                    Err(refusal) => warn!(hook = hook.name, "cannot record the verdict: {}", refusal.message()),
                }
            }
            sleep(period(hook)).await;
        }
    }

    /// Writes only a change, so that a settled server costs the API server nothing.
    async fn record(&self, hook: &Hook, allowed: bool) -> Result<(), tonic::Status> {
        let is_known =
            |server: &GameServer| Ok(server.conditions().get(&hook.name).is_some_and(|it| it.is_true() == allowed));
        if self.sidecar.read(is_known).await? {
            return Ok(());
        }
        self.sidecar.ask(|server| Intent::condition(server, hook.name.clone(), allowed)).await
    }

    async fn call_until_heard(&self, hook: &Hook, constraints: &[Constraint]) -> bool {
        let timeout = Duration::from_secs(if hook.timeout_seconds == 0 { 15 } else { hook.timeout_seconds.into() });
        loop {
            match webhook::call::<Verdict>(&hook.client_config, request(self.server, constraints), timeout).await {
                Ok(verdict) => return verdict.allowed,
                Err(cause) => warn!(hook = hook.name, "{cause}"),
            }
            sleep(period(hook)).await;
        }
    }
}

fn period(hook: &Hook) -> Duration {
    Duration::from_secs(if hook.period_seconds == 0 { 5 } else { hook.period_seconds.into() })
}

fn request(server: &GameServer, constraints: &[Constraint]) -> Value {
    let status = if server.conditions().is_true(UP_TO_DATE) { "InplaceUpdated" } else { "Created" };
    let mut request = json!({"name": server.name(), "namespace": server.ns(), "status": status});
    if !constraints.is_empty() {
        request["constraints"] = json!(constraints);
    }
    request
}
