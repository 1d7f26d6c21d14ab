//! Objects grouped by one of their fields.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use super::store::Change;
use crate::api::Object;

pub struct Index<K> {
    group_of: fn(&K) -> Option<&str>,
    groups: HashMap<String, BTreeMap<String, Arc<K>>>,
}

impl<K: Object> Index<K> {
    pub fn new(group_of: fn(&K) -> Option<&str>) -> Self {
        Self { group_of, groups: HashMap::new() }
    }

    pub fn get<'a>(&'a self, group: &str) -> impl Iterator<Item = &'a Arc<K>> + use<'a, K> {
        self.groups.get(group).into_iter().flat_map(BTreeMap::values)
    }

    pub fn size_of(&self, group: &str) -> usize {
        self.groups.get(group).map_or(0, BTreeMap::len)
    }

    pub fn update(&mut self, Change { old, new }: &Change<K>) {
        if let Some(old) = old
            && let Some(name) = (self.group_of)(old)
            && let Some(group) = self.groups.get_mut(name)
        {
            group.remove(old.id());
            if group.is_empty() {
                self.groups.remove(name);
            }
        }
        if let Some(new) = new
            && let Some(name) = (self.group_of)(new)
        {
            self.groups.entry(name.into()).or_default().insert(new.id().into(), new.clone());
        }
    }
}
