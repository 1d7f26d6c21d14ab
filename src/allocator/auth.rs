//! Who may allocate: the holder of a trusted client certificate anywhere, and of a token where RBAC allows it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{HeaderMap, header::AUTHORIZATION};
use k8s_openapi::api::{
    authentication::v1::{TokenReview, UserInfo},
    authorization::v1::SubjectAccessReview,
};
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

#[derive(Clone)]
pub enum Identity {
    Certified,
    User(Arc<UserInfo>),
}

pub struct Gate {
    cluster: Cluster,
    users: Verdicts<Arc<UserInfo>>,
    rights: Verdicts<()>,
}

impl Gate {
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, users: Verdicts::new(), rights: Verdicts::new() }
    }

    /// It needs no body, so none is read from a stranger.
    pub async fn identify(&self, peer: &Peer, headers: &HeaderMap) -> Result<Identity, Status> {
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
            (Some(Ok(())), _) => Ok(Identity::Certified),
            (_, Some(token)) => self.users.get(token, self.review_token(token)).await.map(Identity::User),
            (Some(Err(cause)), None) => {
                Err(Status::unauthenticated(format!("the client certificate is not trusted: {cause}")))
            }
            (None, None) => {
                Err(Status::unauthenticated("give a trusted client certificate or a service account token"))
            }
        }
    }

    pub async fn authorize(&self, identity: &Identity, namespace: &str) -> Result<(), Status> {
        match identity {
            Identity::Certified => Ok(()),
            Identity::User(user) => {
                let question = json!([namespace, user.username, user.uid, user.groups]).to_string();
                self.rights.get(&question, self.review_access(user, namespace)).await
            }
        }
    }

    async fn review_token(&self, token: &str) -> Result<Arc<UserInfo>, Status> {
        // No audience means the API server's own, which is what a pod's usual token has.
        for audiences in [json!([]), json!([AUDIENCE])] {
            let review = json!({"spec": {"token": token, "audiences": audiences}});
            let status = self.cluster.create::<TokenReview>("", &review).await.map_err(unavailable)?.status;
            if let Some(user) =
                status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user)
            {
                return Ok(user.into());
            }
        }
        Err(Status::unauthenticated("the token is not valid"))
    }

    async fn review_access(&self, user: &UserInfo, namespace: &str) -> Result<(), Status> {
        let access =
            json!({"namespace": namespace, "group": GROUP, "resource": "gameserverallocations", "verb": "create"});
        let review = json!({"spec": {
            "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra, "resourceAttributes": access,
        }});
        let status = self.cluster.create::<SubjectAccessReview>("", &review).await.map_err(unavailable)?.status;
        if status.is_some_and(|status| status.allowed) {
            return Ok(());
        }
        let name = user.username.as_deref().unwrap_or_default();
        Err(Status::permission_denied(format!(
            "{name} may not allocate in {namespace:?}: bind the ClusterRole flattop-allocator there"
        )))
    }
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to map_err")]
fn unavailable(fault: Fault) -> Status {
    Status::unavailable(format!("cannot check the token: {fault}"))
}

/// The API server's answers, by the digest of the question. Callers that arrive together share one review.
struct Verdicts<T> {
    known: Mutex<HashMap<[u8; 32], Arc<Verdict<T>>>>,
    reviews: Semaphore,
}

struct Verdict<T> {
    answer: OnceCell<(Instant, Result<T, Status>)>,
    /// Then it needs no permit, so a flood of bad tokens cannot lock out a matchmaker that is already at work.
    was_allowed: bool,
}

impl<T: Clone> Verdicts<T> {
    fn new() -> Self {
        Self { known: Mutex::default(), reviews: Semaphore::new(MOST_REVIEWS) }
    }

    async fn get(&self, question: &str, review: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        let verdict = self.verdict(Sha256::digest(question).into());
        let judge = async || {
            let permit = self.reviews.try_acquire();
            if permit.is_err() && !verdict.was_allowed {
                return Err(Status::unavailable("too many tokens are being checked; try again"));
            }
            let outcome = review.await;
            Ok((Instant::now() + if outcome.is_ok() { ALLOWED_FOR } else { REFUSED_FOR }, outcome))
        };
        verdict.answer.get_or_try_init(judge).await?.1.clone()
    }

    fn verdict(&self, key: [u8; 32]) -> Arc<Verdict<T>> {
        let (mut known, now) = (self.known.lock(), Instant::now());
        if known.len() == known.capacity() && known.len() >= MOST_VERDICTS {
            known.retain(|_, verdict| {
                verdict.answer.get().is_some_and(|(until, outcome)| outcome.is_ok() && now < *until + ALLOWED_FOR)
            });
        }
        let open = |was_allowed| Arc::new(Verdict { answer: OnceCell::new(), was_allowed });
        let verdict = known.entry(key).or_insert_with(|| open(false));
        if let Some((_, outcome)) = verdict.answer.get().filter(|(until, _)| *until <= now) {
            *verdict = open(outcome.is_ok());
        }
        verdict.clone()
    }
}
