//! Reads `metrics.k8s.io`.
//!
//! That API has no pages, and each record repeats its pod's labels, so a reply is decoded as it arrives and never held.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, BufReader},
    pin::Pin,
    time::Duration,
};

use futures::{AsyncRead, AsyncReadExt};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::{
    runtime::Handle,
    time::{Instant, timeout_at},
};

use crate::{
    api::{
        names::label,
        sizing::{CPU, MEMORY, Quantity, Size},
    },
    cluster::{Cluster, Fault},
};

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, PartialEq)]
pub struct Sample {
    pub time: Timestamp,
    pub containers: Vec<(String, Size)>,
}

/// By pod name: its sample, or what is wrong with it.
pub type Samples = HashMap<String, Result<Sample, String>>;

#[derive(Deserialize)]
struct List {
    items: Option<Vec<Item>>,
}

/// One bad record must not cost the others their samples.
#[derive(Deserialize)]
#[serde(try_from = "Box<RawValue>")]
struct Item(String, Result<Sample, String>);

#[derive(Deserialize)]
struct Named {
    name: String,
}

#[derive(Deserialize)]
struct Header {
    metadata: Named,
}

#[derive(Deserialize)]
struct Record {
    timestamp: Timestamp,
    containers: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    usage: BTreeMap<String, Quantity>,
}

impl TryFrom<Box<RawValue>> for Item {
    type Error = &'static str;

    fn try_from(json: Box<RawValue>) -> Result<Self, Self::Error> {
        let header: Header = serde_json::from_str(json.get()).map_err(|_| "a record has no metadata.name")?;
        Ok(Self(header.metadata.name, sample(&json)))
    }
}

fn sample(json: &RawValue) -> Result<Sample, String> {
    let record: Record = serde_json::from_str(json.get()).map_err(|error| error.to_string())?;
    let mut containers = Vec::with_capacity(record.containers.len());
    for Container { name, usage } in record.containers {
        let used = |resource| {
            let amount = usage.get(resource).map_or(Err("it is missing".into()), |used| used.amount(resource));
            amount.map_err(|error| format!("the {resource} of container {name}: {error}"))
        };
        let size = Size { cpu: used(CPU)?, memory: used(MEMORY)? };
        containers.push((name, size));
    }
    Ok(Sample { time: record.timestamp, containers })
}

pub fn decode(reply: impl io::Read) -> Result<Samples, Fault> {
    let list: List = serde_json::from_reader(BufReader::with_capacity(64 << 10, reply))
        .map_err(|error| Fault::Invalid(format!("its reply cannot be read: {error}")))?;
    Ok(list.items.into_iter().flatten().map(|Item(pod, sample)| (pod, sample)).collect())
}

/// The latest samples of the pods of a namespace's Squads.
pub async fn fetch(cluster: &Cluster, namespace: &str) -> Result<Samples, Fault> {
    let query = form_urlencoded::Serializer::new(String::new()).append_pair("labelSelector", label::SQUAD).finish();
    let request = http::Request::get(format!("/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods?{query}"));
    let request = request.body(Vec::new()).map_err(|error| Fault::Invalid(error.to_string()))?;
    let deadline = Instant::now() + PATIENCE;
    let body = timeout_at(deadline, cluster.client().request_stream(request)).await;
    let body = body.map_err(|_| Fault::Unavailable(format!("it did not answer in {PATIENCE:?}")))??;
    let reply = Blocking { body: Box::pin(body), deadline, runtime: Handle::current() };
    tokio::task::spawn_blocking(|| decode(reply)).await.map_err(|error| Fault::Unavailable(error.to_string()))?
}

struct Blocking {
    body: Pin<Box<dyn AsyncRead + Send>>,
    deadline: Instant,
    runtime: Handle,
}

impl io::Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.block_on(async { timeout_at(self.deadline, self.body.read(buffer)).await? })
    }
}
