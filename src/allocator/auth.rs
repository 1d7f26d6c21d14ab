//! Who may allocate: the holder of a trusted client certificate anywhere, and of a token where RBAC allows it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{HeaderMap, header::AUTHORIZATION};
use k8s_openapi::api::{authentication::v1::TokenReview, authorization::v1::SubjectAccessReview};
use parking_lot::Mutex;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{OnceCell, Semaphore},
    time::Instant,
};
use tonic::Status;

use super::tls::Peer;
use crate::{
    api::names::GROUP,
    cluster::{Cluster, Fault},
};

/// For callers that come through the API server's proxy, which keeps `Authorization` to itself.
pub const TOKEN_HEADER: &str = "flattop-token";
/// A token for this audience is of no use at the API server.
pub const AUDIENCE: &str = "flattop-allocator";

const ALLOWED_FOR: Duration = Duration::from_secs(30);
const REFUSED_FOR: Duration = Duration::from_secs(1);
const MOST_VERDICTS: usize = 4096;
const MOST_REVIEWS: usize = 64;

type Verdict = Arc<OnceCell<(Instant, Result<(), Status>)>>;

pub struct Gate {
    cluster: Cluster,
    /// By the digest of namespace and token. Callers that arrive together share one review.
    verdicts: Mutex<HashMap<[u8; 32], Verdict>>,
    reviews: Semaphore,
}

impl Gate {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, verdicts: Mutex::default(), reviews: Semaphore::new(MOST_REVIEWS) }
    }

    pub async fn admit(&self, peer: &Peer, headers: &HeaderMap, namespace: &str) -> Result<(), Status> {
        let bearer = || {
            headers
                .get(AUTHORIZATION)?
                .to_str()
                .ok()?
                .split_once(' ')
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        };
        let token = headers.get(TOKEN_HEADER).and_then(|value| value.to_str().ok()).or_else(|| Some(bearer()?.1));
        match (peer.is_trusted(), token.map(str::trim).filter(|token| !token.is_empty())) {
            (Some(Ok(())), _) => Ok(()),
            (_, Some(token)) => {
                self.verdict(token, namespace).get_or_init(|| self.judge(token, namespace)).await.1.clone()
            }
            (Some(Err(cause)), None) => {
                Err(Status::unauthenticated(format!("the client certificate is not trusted: {cause}")))
            }
            (None, None) => {
                Err(Status::unauthenticated("give a trusted client certificate or a service account token"))
            }
        }
    }

    fn verdict(&self, token: &str, namespace: &str) -> Verdict {
        let key = Sha256::new().chain_update(namespace).chain_update([0]).chain_update(token).finalize().into();
        let is_stale = |verdict: &Verdict| verdict.get().is_some_and(|(until, _)| *until <= Instant::now());
        let mut verdicts = self.verdicts.lock();
        if verdicts.len() >= MOST_VERDICTS {
            verdicts
                .retain(|_, verdict| verdict.get().is_some_and(|(_, outcome)| outcome.is_ok()) && !is_stale(verdict));
        }
        let verdict = verdicts.entry(key).or_default();
        if is_stale(verdict) {
            *verdict = Verdict::default();
        }
        verdict.clone()
    }

    async fn judge(&self, token: &str, namespace: &str) -> (Instant, Result<(), Status>) {
        let outcome = match self.reviews.try_acquire() {
            Ok(_permit) => self.review(token, namespace).await,
            Err(_) => Err(Status::unavailable("too many tokens are being checked; try again")),
        };
        (Instant::now() + if outcome.is_ok() { ALLOWED_FOR } else { REFUSED_FOR }, outcome)
    }

    async fn review(&self, token: &str, namespace: &str) -> Result<(), Status> {
        let unavailable = |fault: Fault| Status::unavailable(format!("cannot check the token: {fault}"));
        let mut user = None;
        // No audience means the API server's own, which is what a pod's usual token has.
        for audiences in [json!([]), json!([AUDIENCE])] {
            let review = json!({"spec": {"token": token, "audiences": audiences}});
            let status = self.cluster.create::<TokenReview>("", &review).await.map_err(unavailable)?.status;
            user = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
            if user.is_some() {
                break;
            }
        }
        let user = user.ok_or_else(|| Status::unauthenticated("the token is not valid"))?;
        let access =
            json!({"namespace": namespace, "group": GROUP, "resource": "gameserverallocations", "verb": "create"});
        let review = json!({"spec": {
            "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra, "resourceAttributes": access,
        }});
        let status = self.cluster.create::<SubjectAccessReview>("", &review).await.map_err(unavailable)?.status;
        if status.is_some_and(|status| status.allowed) {
            return Ok(());
        }
        let name = user.username.unwrap_or_default();
        Err(Status::permission_denied(format!(
            "{name} may not allocate in {namespace:?}: bind the ClusterRole flattop-allocator there"
        )))
    }
}
