//! Agones' beta service: counters and lists.

use std::collections::HashSet;

use tonic::{Request, Response, Status};

use super::Agones;
use crate::{
    api::{GameServer, tally},
    sidecar::{
        Reply,
        intent::{CounterChange, Intent, ListChange},
    },
    wire::agones::beta::{
        AddListValueRequest, Counter, CounterUpdateRequest, GetCounterRequest, GetListRequest, List,
        RemoveListValueRequest, UpdateCounterRequest, UpdateListRequest, sdk_server::Sdk,
    },
};

fn counter(server: &GameServer, name: &str) -> Result<tally::Counter, Status> {
    server.spec.counter(name).ok_or_else(|| Status::not_found(format!("spec.counters has no {name:?}")))
}

fn list<'a>(server: &'a GameServer, name: &str) -> Result<&'a tally::List, Status> {
    server.spec.list(name).ok_or_else(|| Status::not_found(format!("spec.lists has no {name:?}")))
}

fn check_counter_change(mut counter: tally::Counter, change: CounterChange) -> Result<(), Status> {
    if change == (CounterChange { capacity: None, count: None, difference: 0 }) {
        return Err(Status::invalid_argument("the request sets none of capacity, count and countDiff"));
    }
    if change.capacity.is_some_and(|capacity| capacity < 0) {
        return Err(Status::out_of_range("capacity must not be negative"));
    }
    counter.set_capacity(change.capacity.unwrap_or(counter.capacity));
    let set = change.count.unwrap_or(counter.count);
    let outside =
        [set, set.saturating_add(change.difference)].into_iter().find(|count| !(0..=counter.capacity).contains(count));
    outside.map_or(Ok(()), |count| {
        Err(Status::out_of_range(format!("a count of {count} is outside 0 to {}", counter.capacity)))
    })
}

fn replacement(list: List, paths: &[String]) -> Result<ListChange, Status> {
    if let Some(path) = paths.iter().find(|path| !["name", "capacity", "values"].contains(&path.as_str())) {
        return Err(Status::invalid_argument(format!("update_mask: a list has no field {path:?}")));
    }
    let is_masked = |field| paths.iter().any(|path| path == field);
    // Node's setListCapacity sends a mask with no paths.
    let capacity = (paths.is_empty() || is_masked("capacity")).then_some(list.capacity);
    if capacity.is_some_and(|capacity| !(0..=tally::List::MAX_CAPACITY).contains(&capacity)) {
        return Err(Status::out_of_range(format!("capacity must be within 0 to {}", tally::List::MAX_CAPACITY)));
    }
    let mut seen = HashSet::new();
    let unique = list.values.into_iter().filter(|value| seen.insert(value.clone())).zip(0..tally::List::MAX_CAPACITY);
    let values = is_masked("values").then(|| unique.map(|(value, _)| value).collect::<Vec<_>>());
    values.iter().flatten().try_for_each(|value| tally::List::check_value(value)).map_err(Status::out_of_range)?;
    Ok(ListChange::Replace { capacity, values })
}

fn check_list_change(list: &tally::List, change: &ListChange) -> Result<(), Status> {
    match change {
        ListChange::Add(_) if list.usage().room() <= 0 => {
            Err(Status::out_of_range(format!("the list is full at {}", list.capacity)))
        }
        ListChange::Add(value) if list.contains(value) => {
            Err(Status::already_exists(format!("{value:?} is in the list")))
        }
        ListChange::Add(value) => tally::List::check_value(value).map_err(Status::out_of_range),
        ListChange::Remove(value) if !list.contains(value) => {
            Err(Status::not_found(format!("{value:?} is not in the list")))
        }
        ListChange::Remove(_) | ListChange::Replace { .. } => Ok(()),
    }
}

impl Agones {
    async fn show_counter(&self, name: String) -> Reply<Counter> {
        let tally::Counter { count, capacity } = self.0.read(|server| counter(server, &name)).await?;
        Ok(Response::new(Counter { name, count, capacity }))
    }

    async fn show_list(&self, name: String) -> Reply<List> {
        let tally::List { values, capacity } = self.0.read(|server| list(server, &name).cloned()).await?;
        Ok(Response::new(List { name, capacity, values }))
    }

    async fn change_list(&self, name: String, change: ListChange) -> Reply<List> {
        self.0
            .ask(|server| check_list_change(list(server, &name)?, &change).map(|()| Intent::List(name.clone(), change)))
            .await?;
        self.show_list(name).await
    }
}

#[tonic::async_trait]
impl Sdk for Agones {
    async fn get_counter(&self, request: Request<GetCounterRequest>) -> Reply<Counter> {
        self.0.called(format_args!("GetCounter {:?}", request.get_ref().name));
        self.show_counter(request.into_inner().name).await
    }

    async fn update_counter(&self, request: Request<UpdateCounterRequest>) -> Reply<Counter> {
        let request = request.into_inner().counter_update_request;
        let CounterUpdateRequest { name, count, capacity, count_diff: difference } =
            request.ok_or_else(|| Status::invalid_argument("counterUpdateRequest is missing"))?;
        let change = CounterChange { capacity, count, difference };
        self.0.called(format_args!("UpdateCounter {name:?} {change:?}"));
        self.0
            .ask(|server| {
                check_counter_change(counter(server, &name)?, change).map(|()| Intent::Counter(name.clone(), change))
            })
            .await?;
        self.show_counter(name).await
    }

    async fn get_list(&self, request: Request<GetListRequest>) -> Reply<List> {
        self.0.called(format_args!("GetList {:?}", request.get_ref().name));
        self.show_list(request.into_inner().name).await
    }

    async fn update_list(&self, request: Request<UpdateListRequest>) -> Reply<List> {
        let UpdateListRequest { list: Some(list), update_mask: Some(mask) } = request.into_inner() else {
            return Err(Status::invalid_argument("both list and update_mask are required"));
        };
        self.0.called(format_args!("UpdateList {list:?} {:?}", mask.paths));
        self.change_list(list.name.clone(), replacement(list, &mask.paths)?).await
    }

    async fn add_list_value(&self, request: Request<AddListValueRequest>) -> Reply<List> {
        let AddListValueRequest { name, value } = request.into_inner();
        self.0.called(format_args!("AddListValue {name:?} {value:?}"));
        self.change_list(name, ListChange::Add(value)).await
    }

    async fn remove_list_value(&self, request: Request<RemoveListValueRequest>) -> Reply<List> {
        let RemoveListValueRequest { name, value } = request.into_inner();
        self.0.called(format_args!("RemoveListValue {name:?} {value:?}"));
        self.change_list(name, ListChange::Remove(value)).await
    }
}
