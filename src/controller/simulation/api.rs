//! A model of the API server and the kubelets: slow, lossy, and as strict about versions as the real ones.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use axum::body::{Body, Bytes};
use http::{Method, Request, Response};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep, sleep_until},
};

use super::referee::Referee;
use crate::{clock, cluster::Cluster};

/// A safeguard that the model defeats, to show that the referee notices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    DeletePrecondition,
    AllocationVersion,
    /// Replies carry no usable version, so the cache learns of its own writes from the watch alone.
    PendingWrites,
}

/// How often things go wrong, in percent.
#[derive(Clone, Copy, Default)]
pub struct Weather {
    pub lost_writes: u8,
    pub refusals: u8,
    pub watch_trouble: u8,
    pub longest_lag: Duration,
}

pub type Objects = BTreeMap<String, BTreeMap<String, Value>>;

#[derive(Default)]
pub struct Store {
    /// By plural, then name. There is one namespace.
    pub objects: Objects,
    pub weather: Weather,
    pub sabotage: Option<Sabotage>,
    pub referee: Referee,
    /// By the controller.
    pub writes: usize,
    pub version: u64,
    history: Vec<(u64, String, Bytes)>,
    watchers: Vec<(String, mpsc::UnboundedSender<(Instant, Bytes)>)>,
}

#[derive(Clone, Default)]
pub struct Api {
    pub store: Arc<Mutex<Store>>,
    pub wrote: Arc<Notify>,
}

type Answer = Result<Value, (u16, &'static str)>;

pub fn chance(percent: u8) -> bool {
    fastrand::u8(..100) < percent
}

pub fn up_to(longest: Duration) -> Duration {
    longest.mul_f32(fastrand::f32().powi(3))
}

impl Store {
    pub fn get(&self, kind: &str, name: &str) -> Option<&Value> {
        self.objects.get(kind)?.get(name)
    }

    pub fn all(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.objects.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn create(&mut self, kind: &str, mut object: Value) -> Value {
        let metadata = &mut object["metadata"];
        (metadata["uid"], metadata["generation"]) = (format!("uid-{}", self.version).into(), 1.into());
        metadata["creationTimestamp"] = clock::now().strftime("%FT%TZ").to_string().into();
        if kind != "nodes" {
            metadata["namespace"] = "games".into();
        }
        self.commit(kind, object, false)
    }

    /// Changes an object, as someone other than the controller.
    pub fn patch(&mut self, kind: &str, name: &str, patch: &Value) {
        if let Some(mut object) = self.get(kind, name).cloned() {
            json_patch::merge(&mut object, patch);
            self.update(kind, object);
        }
    }

    pub fn delete(&mut self, kind: &str, name: &str) -> Option<Value> {
        let mut object = self.get(kind, name)?.clone();
        if object["metadata"]["deletionTimestamp"].is_null() {
            object["metadata"]["deletionTimestamp"] = clock::now().strftime("%FT%TZ").to_string().into();
        }
        Some(self.update(kind, object))
    }

    pub fn remove(&mut self, kind: &str, name: &str) {
        if let Some(object) = self.get(kind, name).cloned() {
            self.commit(kind, object, true);
        }
    }

    fn update(&mut self, kind: &str, mut object: Value) -> Value {
        let stored = self.get(kind, object["metadata"]["name"].as_str().unwrap()).unwrap();
        if *stored == object {
            return object;
        }
        let (old, metadata) = (&stored["metadata"], &object["metadata"]);
        let is_gone = kind != "pods" && !metadata["deletionTimestamp"].is_null() && metadata["finalizers"][0].is_null();
        if stored["spec"] != object["spec"] || old["deletionTimestamp"] != metadata["deletionTimestamp"] {
            object["metadata"]["generation"] = (old["generation"].as_i64().unwrap() + 1).into();
        }
        self.commit(kind, object, is_gone)
    }

    fn commit(&mut self, kind: &str, mut object: Value, is_gone: bool) -> Value {
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
        let (name, of_kind) =
            (object["metadata"]["name"].as_str().unwrap().to_owned(), self.objects.entry(kind.into()).or_default());
        if is_gone {
            of_kind.remove(&name)
        } else {
            of_kind.insert(name, object.clone())
        };
        let line = Bytes::from(format!(
            "{{\"type\":\"{}\",\"object\":{object}}}\n",
            if is_gone { "DELETED" } else { "MODIFIED" }
        ));
        self.watchers.retain(|(_, watcher)| !watcher.is_closed());
        for (_, watcher) in self.watchers.iter().filter(|(watched, _)| watched == kind) {
            let expired = Bytes::from_static(b"{\"type\":\"ERROR\",\"object\":{\"code\":410}}\n");
            let lines = if chance(self.weather.watch_trouble) {
                [&line, if fastrand::bool() { &line } else { &expired }]
            } else {
                [&line, &Bytes::new()]
            };
            let due = Instant::now() + up_to(self.weather.longest_lag);
            lines.into_iter().filter(|line| !line.is_empty()).for_each(|line| drop(watcher.send((due, line.clone()))));
        }
        self.history.push((self.version, kind.into(), line));
        self.referee.inspect(&self.objects);
        object
    }

    pub fn digest(&self) -> String {
        crate::api::digest::digest(&self.history.iter().map(|(_, _, line)| String::from_utf8_lossy(line)).collect())
    }

    pub fn print_history(&self) {
        self.history
            .iter()
            .for_each(|(version, kind, line)| print!("{version} {kind} {}", String::from_utf8_lossy(line)));
    }

    fn write(&mut self, method: &Method, path: &[String], mut body: Value) -> Answer {
        self.writes += 1;
        let (kind, name) = (
            &*path[0],
            path.get(1).map_or_else(|| body["metadata"]["name"].as_str().unwrap().to_owned(), Clone::clone),
        );
        let Some(stored) = self.get(kind, &name).cloned() else {
            if method != Method::POST {
                return Err((404, "NotFound"));
            }
            self.referee.creates(kind, &body, &self.objects);
            return Ok(self.create(kind, body));
        };
        let (conditions, is_ignored) = match *method {
            Method::POST => return Err((409, "AlreadyExists")),
            Method::DELETE => (&body["preconditions"], self.sabotage == Some(Sabotage::DeletePrecondition)),
            _ => (
                &body["metadata"],
                self.sabotage == Some(Sabotage::AllocationVersion) && body["spec"]["session"].is_object(),
            ),
        };
        if !is_ignored
            && ["uid", "resourceVersion"]
                .iter()
                .any(|key| !conditions[key].is_null() && conditions[key] != stored["metadata"][key])
        {
            return Err((409, "Conflict"));
        }
        if method == Method::DELETE {
            self.referee.deletes(kind, &stored);
            return Ok(self.delete(kind, &name).unwrap());
        }
        let mut object = stored.clone();
        if let Some(image) = body.pointer_mut("/spec/containers/0/image").map(Value::take) {
            (object["spec"]["containers"][0]["image"], body["spec"]) = (image, json!({}));
        }
        body["metadata"].as_object_mut().unwrap().retain(|key, _| key != "managedFields" && key != "resourceVersion");
        let status = body.as_object_mut().unwrap().remove("status").unwrap_or(json!({}));
        if path.len() > 2 {
            json_patch::merge(&mut object["status"], &status);
        } else {
            json_patch::merge(&mut object, &body);
        }
        Ok(self.update(kind, object))
    }

    fn read(&self, path: &[String]) -> Answer {
        match path {
            [kind] => Ok(
                json!({"metadata": {"resourceVersion": self.version.to_string()}, "items": self.all(kind).collect::<Vec<_>>()}),
            ),
            [kind, name] => self.get(kind, name).cloned().ok_or((404, "NotFound")),
            _ => unreachable!(),
        }
    }

    fn watch(&mut self, kind: &str, after: u64) -> Body {
        let (sender, events) = mpsc::unbounded_channel();
        let missed = self.history.iter().filter(|(version, of_kind, _)| *version > after && of_kind == kind);
        missed.for_each(|(_, _, line)| drop(sender.send((Instant::now(), line.clone()))));
        self.watchers.push((kind.into(), sender));
        let ends = Instant::now() + Duration::from_mins(1);
        Body::from_stream(futures::stream::unfold(events, move |mut events| async move {
            let (due, line) = tokio::time::timeout_at(ends, events.recv()).await.ok()??;
            sleep_until(due).await;
            Some((Ok::<_, Infallible>(line), events))
        }))
    }
}

impl Api {
    pub fn cluster(&self) -> Cluster {
        let api = self.clone();
        Cluster::from(kube::Client::new(tower::service_fn(move |request| api.clone().serve(request)), "games"))
    }

    async fn serve(self, request: Request<kube::client::Body>) -> Result<Response<Body>, Infallible> {
        let (head, body) = request.into_parts();
        let path = head.uri.path().split('/').skip_while(|part| !part.starts_with("v1")).skip(1);
        let path: Vec<_> = path.filter(|part| !["namespaces", "games"].contains(part)).map(String::from).collect();
        let (weather, query) = (self.store.lock().weather, head.uri.query().unwrap_or_default());
        let answer = if let Some((_, after)) =
            query.split_once("resourceVersion=").filter(|_| query.contains("watch=true"))
        {
            return Ok(Response::new(
                self.store.lock().watch(&path[0], after.split('&').next().unwrap().parse().unwrap()),
            ));
        } else if head.uri.path().contains("metrics.k8s.io") {
            Err((404, "NotFound"))
        } else if path[0] == "events" {
            Ok(json!({"metadata": {}, "involvedObject": {}}))
        } else if chance(weather.refusals) {
            Err((429, "TooManyRequests"))
        } else if head.method == Method::GET {
            self.store.lock().read(&path)
        } else {
            let (is_lost, body) =
                (chance(weather.lost_writes), serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap());
            // A task of its own, so that it lands even if the controller has died or given up.
            let write = tokio::spawn(self.land(
                head.method,
                path,
                body,
                if is_lost { Duration::from_millis(4900) } else { weather.longest_lag / 4 },
            ));
            if is_lost { Err((504, "Timeout")) } else { write.await.unwrap() }
        };
        sleep(up_to(weather.longest_lag / 4)).await;
        let (code, body) = answer.map_or_else(
            |(code, reason)| (code, json!({"code": code, "reason": reason, "message": reason})),
            |it| (200, it),
        );
        Ok(Response::builder().status(code).body(body.to_string().into()).unwrap())
    }

    async fn land(self, method: Method, path: Vec<String>, body: Value, longest: Duration) -> Answer {
        sleep(up_to(longest)).await;
        let mut store = self.store.lock();
        let mut object = store.write(&method, &path, body)?;
        self.wrote.notify_waiters();
        if path[0] == "pods" {
            tokio::spawn(self.clone().kubelet(object["metadata"]["name"].as_str().unwrap().into()));
        }
        if store.sabotage == Some(Sabotage::PendingWrites) && path[0] == "gameservers" && method == Method::POST {
            object["metadata"]["resourceVersion"] = "0".into();
        }
        Ok(object)
    }

    /// Brings one pod's status in line with its spec, a little later.
    pub async fn kubelet(self, name: String) {
        sleep(Duration::from_millis(fastrand::u64(10..500))).await;
        let mut store = self.store.lock();
        let Some(pod) = store.get("pods", &name) else { return };
        let (image, game) = (&pod["spec"]["containers"][0]["image"], &pod["status"]["containerStatuses"][0]);
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            return store.remove("pods", &name);
        }
        if game["image"] == *image {
            return;
        }
        let port = |pod: &Value| pod["spec"]["containers"][0]["ports"][0]["hostPort"].as_u64();
        let fits = |node: &&Value| {
            let is_taken =
                |other: &Value| other["spec"]["nodeName"] == node["metadata"]["name"] && port(other) == port(pod);
            node["spec"]["unschedulable"] != true && !store.all("pods").any(is_taken)
        };
        let free: Vec<_> = store.all("nodes").filter(fits).map(|node| &node["metadata"]["name"]).collect();
        let Some(node) = pod["spec"].get("nodeName").or_else(|| fastrand::choice(free)) else {
            return self.retry(name);
        };
        let (run, now) =
            (game["restartCount"].as_u64().map_or(0, |run| run + 1), clock::now().strftime("%FT%TZ").to_string());
        let game = json!({"name": "server", "image": image, "containerID": run.to_string(), "restartCount": run, "state": {"running": {"startedAt": now}}});
        let status = json!({"phase": "Running", "podIP": "10.1.0.1", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [game]});
        let patch = json!({"spec": {"nodeName": node}, "status": status});
        store.patch("pods", &name, &patch);
    }

    fn retry(&self, name: String) {
        tokio::spawn(self.clone().kubelet(name));
    }
}
