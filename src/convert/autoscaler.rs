//! Folds a `FleetAutoscaler` into `spec.autoscale` of its Squad.

use jiff::SignedDuration;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value, json};

use super::forget_the_cluster;
use crate::{
    manifest::{self, Remark, path_to},
    validate::UNKNOWN,
};

/// The highest `maxReplicas`, for a policy that has none.
const UNBOUNDED: u64 = i32::MAX as u64;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Spec {
    #[serde(rename = "fleetName")]
    _fleet_name: IgnoredAny,
    policy: Policy,
    sync: Option<Sync>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Sync {
    #[serde(rename = "type")]
    _type: Option<SyncKind>,
    fixed_interval: Option<Interval>,
}

#[derive(Deserialize)]
enum SyncKind {
    FixedInterval,
    #[serde(rename = "")]
    Unset,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Interval {
    seconds: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Policy {
    /// Of an entry in a chain.
    id: Option<String>,
    r#type: Kind,
    buffer: Option<Buffer>,
    counter: Option<Capacity>,
    list: Option<Capacity>,
    webhook: Option<Map<String, Value>>,
    schedule: Option<Box<Schedule>>,
    chain: Option<Vec<Policy>>,
    wasm: Option<IgnoredAny>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
enum Kind {
    Buffer,
    Counter,
    List,
    Webhook,
    Schedule,
    Chain,
    Wasm,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Buffer {
    #[serde(rename = "bufferSize")]
    size: Value,
    #[serde(default)]
    min_replicas: u64,
    max_replicas: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Capacity {
    key: String,
    buffer_size: Value,
    #[serde(default, rename = "minCapacity")]
    least: u64,
    #[serde(rename = "maxCapacity")]
    most: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Schedule {
    #[serde(default)]
    between: Between,
    #[serde(default)]
    active_period: ActivePeriod,
    policy: Policy,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Between {
    start: String,
    end: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct ActivePeriod {
    timezone: String,
    start_cron: String,
    duration: String,
}

/// The notes, or the error, are about fields of the autoscaler.
pub fn fold(autoscaler: &Value, squad: &mut Map<String, Value>) -> Result<Vec<Remark>, Remark> {
    let mut keys = autoscaler.as_object().into_iter().flat_map(Map::keys);
    if let Some(key) = keys.find(|key| !["apiVersion", "kind", "metadata", "spec", "status"].contains(&key.as_str())) {
        return Err(Remark::new(path_to("", key), UNKNOWN));
    }
    let mut spec = autoscaler["spec"].clone();
    manifest::drop_nulls(&mut spec);
    let Spec { policy, sync, .. } = serde_path_to_error::deserialize(spec).map_err(|error| {
        Remark::new(format!("spec.{}", error.path()).trim_end_matches('.'), error.inner().to_string())
    })?;
    let period = sync.and_then(|sync| sync.fixed_interval?.seconds).filter(|seconds| *seconds > 0);
    let mut folding = Folding { period, rules: Vec::new(), notes: Vec::new() };
    folding.add(&policy, "spec.policy", json!({"name": "schedule"}), &[])?;
    let Folding { mut rules, mut notes, .. } = folding;

    if period.is_some() && rules.iter().all(|rule| rule["webhook"].is_null()) {
        notes.push(Remark::new("spec.sync", "left out: a Squad scales at each allocation"));
    }
    let mut metadata = autoscaler["metadata"].clone();
    forget_the_cluster(&mut metadata);
    for field in metadata.as_object().into_iter().flat_map(Map::keys).filter(|it| *it != "name" && *it != "namespace") {
        notes.push(Remark::new(path_to("metadata", field), "left out: the autoscaler is no object of its own"));
    }
    let highest = rules.iter().map(|rule| rule["maxReplicas"].as_u64().unwrap_or(UNBOUNDED)).max();
    let Some(highest) = highest else { return Ok(notes) };
    let autoscale = if matches!(policy.r#type, Kind::Schedule | Kind::Chain) {
        // While no rule decides the size stays, and it begins at `replicas`.
        let first_size = squad.get("replicas").and_then(Value::as_u64).unwrap_or_default();
        json!({"rules": rules, "maxReplicas": highest.max(first_size)})
    } else {
        if policy.r#type != Kind::Webhook {
            squad.remove("replicas");
        }
        let mut only = rules.swap_remove(0);
        super::take(&mut only, "name");
        only["maxReplicas"] = highest.into();
        only
    };
    squad.insert("autoscale".into(), autoscale);
    Ok(notes)
}

struct Folding {
    period: Option<u32>,
    rules: Vec<Value>,
    notes: Vec<Remark>,
}

impl Folding {
    /// `rule` has what the policies around this one, which are of the kinds in `within`, have given it.
    fn add(&mut self, policy: &Policy, path: &str, mut rule: Value, within: &[Kind]) -> Result<(), Remark> {
        let kind = policy.r#type;
        let block = |kind: Kind| format!("{kind:?}").to_lowercase();
        let (own, inner) = (path_to(path, &block(kind)), [within, &[kind]].concat());
        if within.contains(&kind) || kind == Kind::Chain && !within.is_empty() {
            return Err(Remark::new(path_to(path, "type"), format!("a {kind:?} cannot be nested here")));
        }
        for other in policy.blocks().filter(|other| *other != kind) {
            self.notes.push(Remark::new(path_to(path, &block(other)), format!("left out: the type is {kind:?}")));
        }
        if policy.id.as_ref().is_some_and(|id| !id.is_empty()) && within.last() != Some(&Kind::Chain) {
            self.notes.push(Remark::new(path_to(path, "id"), "left out: only an entry of a chain has a name"));
        }
        let missing = || Remark::new(&own, format!("is required when the type is {kind:?}"));
        match kind {
            Kind::Buffer => {
                let Buffer { size, min_replicas, max_replicas } = policy.buffer.as_ref().ok_or_else(missing)?;
                rule["buffer"] = size.clone();
                (rule["minReplicas"], rule["maxReplicas"]) = (json!(min_replicas), json!(max_replicas));
            }
            Kind::Counter | Kind::List => {
                let given = if kind == Kind::List { &policy.list } else { &policy.counter };
                let Capacity { key, buffer_size, least, most } = given.as_ref().ok_or_else(missing)?;
                let most = UNBOUNDED.min(*most);
                rule[block(kind)] =
                    json!({"key": key, "buffer": buffer_size, "minCapacity": least, "maxCapacity": most});
                // A game can lower its capacity to 1, so any lower number could bind where Agones does not.
                rule["maxReplicas"] = most.into();
            }
            Kind::Webhook => {
                let mut webhook = policy.webhook.clone().ok_or_else(missing)?;
                webhook.retain(|_, value| *value != "");
                webhook.extend(self.period.map(|seconds| ("periodSeconds".into(), seconds.into())));
                rule["webhook"] = webhook.into();
                let message = format!("Agones puts no limit on its answer, so maxReplicas is {UNBOUNDED}; lower it");
                self.notes.push(Remark::new(own, message));
            }
            Kind::Schedule => {
                let schedule = policy.schedule.as_ref().ok_or_else(missing)?;
                let times = self.schedule(schedule, &own)?;
                if !times.is_empty() {
                    rule["schedule"] = times.into();
                }
                return self.add(&schedule.policy, &path_to(&own, "policy"), rule, &inner);
            }
            Kind::Chain => {
                for (index, entry) in policy.chain.as_ref().ok_or_else(missing)?.iter().enumerate() {
                    let name = entry.id.clone().filter(|id| !id.is_empty()).unwrap_or_else(|| index.to_string());
                    self.add(entry, &format!("{own}[{index}]"), json!({"name": name}), &inner)?;
                }
                return Ok(());
            }
            Kind::Wasm => {
                let message =
                    "left out, so it scales nothing: Flattop runs no Wasm; serve the same JSON from a webhook";
                self.notes.push(Remark::new(own, message));
                return Ok(());
            }
        }
        self.rules.push(rule);
        Ok(())
    }

    fn schedule(&mut self, schedule: &Schedule, path: &str) -> Result<Map<String, Value>, Remark> {
        let Between { start, end } = &schedule.between;
        let ActivePeriod { timezone, start_cron, duration } = &schedule.active_period;
        // Go's zero time means that there is no bound, and so does an end past the years that a Squad can hold.
        let is_bound = |time: &str| !time.starts_with("0001-");
        let is_never = end.get(..4).and_then(|year| year.parse::<u16>().ok()).is_some_and(|year| year >= 3000);
        let mut fields = Vec::new();
        fields.extend(is_bound(start).then(|| ("start", start.clone())));
        fields.extend((is_bound(end) && !is_never).then(|| ("end", end.clone())));
        if !start_cron.is_empty() && !duration.is_empty() {
            let length = whole_units(duration).ok_or_else(|| {
                Remark::new(format!("{path}.activePeriod.duration"), "must be a length of time such as 2h45m")
            })?;
            fields.extend([
                ("cron", five_fields(start_cron).into()),
                ("duration", length),
                ("timeZone", timezone.clone()),
            ]);
        } else if !start_cron.is_empty() || !duration.is_empty() {
            let message = "left out: without both startCron and duration, a period is always active";
            self.notes.push(Remark::new(path_to(path, "activePeriod"), message));
        }
        let given = fields.into_iter().filter(|(_, text)| !text.is_empty());
        Ok(given.map(|(field, text)| (field.into(), text.into())).collect())
    }
}

impl Policy {
    fn blocks(&self) -> impl Iterator<Item = Kind> {
        let given = [
            (Kind::Buffer, self.buffer.is_some()),
            (Kind::Counter, self.counter.is_some()),
            (Kind::List, self.list.is_some()),
            (Kind::Webhook, self.webhook.is_some()),
            (Kind::Schedule, self.schedule.is_some()),
            (Kind::Chain, self.chain.is_some()),
            (Kind::Wasm, self.wasm.is_some()),
        ];
        given.into_iter().filter_map(|(kind, is_given)| is_given.then_some(kind))
    }
}

/// Go also reads fractions, such as `1.5h`.
fn whole_units(duration: &str) -> Option<String> {
    let seconds = duration.parse::<SignedDuration>().ok()?.as_secs();
    let parts = [(seconds / 3600, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let written: Vec<_> =
        parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect();
    (!written.is_empty()).then(|| written.concat())
}

fn five_fields(cron: &str) -> &str {
    match cron {
        "@hourly" => "0 * * * *",
        "@daily" | "@midnight" => "0 0 * * *",
        "@weekly" => "0 0 * * 0",
        "@monthly" => "0 0 1 * *",
        "@yearly" | "@annually" => "0 0 1 1 *",
        _ => cron,
    }
}
