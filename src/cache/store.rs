//! The objects of one kind, fed both by its watch and by the replies to our own writes.
//!
//! The two arrive in any order. Versions decide: nothing replaces a newer copy, and nothing that the watch
//! has already passed is taken from a reply, or a late reply would bring a deleted object back.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use crate::{
    api::{Key, Object, names::annotation},
    cluster::watch::Event,
};

/// An object that appeared, changed or went. A name that is reused gives two of these.
pub struct Change<K> {
    pub old: Option<Arc<K>>,
    pub new: Option<Arc<K>>,
}

impl<K> Change<K> {
    pub fn both(&self) -> impl Iterator<Item = &Arc<K>> {
        self.old.iter().chain(&self.new)
    }
}

pub struct Store<K> {
    objects: HashMap<Key, Arc<K>>,
    /// How far each watch has come, by its namespace, which is empty for all. Absent until its first list has ended.
    watched: BTreeMap<String, u64>,
}

impl<K> Default for Store<K> {
    fn default() -> Self {
        Self { objects: HashMap::new(), watched: BTreeMap::new() }
    }
}

impl<K: Object> Store<K> {
    pub fn get(&self, key: &Key) -> Option<&Arc<K>> {
        self.objects.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<K>> {
        self.objects.values()
    }

    pub fn has_listed(&self, namespace: &str) -> bool {
        self.watched_in(namespace).is_some()
    }

    fn watched_in(&self, namespace: &str) -> Option<u64> {
        self.watched.get("").or_else(|| self.watched.get(namespace)).copied()
    }

    fn advance(&mut self, namespace: &str, object: &K) {
        if let Some(watched) = self.watched.get_mut(namespace) {
            *watched = object.revision_in_store().max(*watched);
        }
    }

    /// Takes an event from the watch on this namespace. It says nothing about any other.
    pub fn apply(&mut self, namespace: &str, event: Event<K>) -> Vec<Change<K>> {
        match event {
            Event::Listed(object) => self.put(object),
            Event::Changed(object) => {
                self.advance(namespace, &object);
                self.put(object)
            }
            Event::Deleted(object) => {
                self.advance(namespace, &object);
                let key = object.key();
                let is_that_one = self.get(&key).is_some_and(|held| {
                    held.id() == object.id() || held.revision_in_store() < object.revision_in_store()
                });
                let old = is_that_one.then(|| self.objects.remove(&key));
                old.map(|old| Change { old, new: None }).into_iter().collect()
            }
            Event::ListEnded { keys, version } => {
                self.watched.insert(namespace.into(), version);
                let is_missing =
                    |key: &Key| (namespace.is_empty() || key.namespace == namespace) && !keys.contains(key);
                let gone = self.objects.extract_if(|key, held| is_missing(key) && held.revision_in_store() <= version);
                // In a fixed order, so that the simulation can replay a seed.
                gone.collect::<BTreeMap<_, _>>().into_values().map(|old| Change { old: Some(old), new: None }).collect()
            }
        }
    }

    /// Takes the reply to a write, so that the next decision does not wait for the watch.
    pub fn record(&mut self, object: K) -> Vec<Change<K>> {
        if self.watched_in(object.ns()) >= Some(object.revision_in_store()) { Vec::new() } else { self.put(object) }
    }

    fn put(&mut self, mut object: K) -> Vec<Change<K>> {
        let key = object.key();
        if self.get(&key).is_some_and(|held| held.revision_in_store() >= object.revision_in_store()) {
            return Vec::new();
        }
        if let Some(annotations) = &mut object.meta_mut().annotations {
            annotations.remove(annotation::LAST_APPLIED);
        }
        // Decoding leaves room for four items in every list. A copy has none to spare.
        let new = Arc::new(object.clone());
        match self.objects.insert(key, new.clone()) {
            Some(old) if old.id() != new.id() => {
                vec![Change { old: Some(old), new: None }, Change { old: None, new: Some(new) }]
            }
            old => vec![Change { old, new: Some(new) }],
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::api::Pod;

    fn pod(name: &str, uid: &str, version: u64) -> Pod {
        let metadata = serde_json::json!({"name": name, "uid": uid, "resourceVersion": version.to_string()});
        Pod { metadata: serde_json::from_value(metadata).unwrap(), ..Pod::default() }
    }

    fn synced(version: u64) -> Store<Pod> {
        let mut store = Store::default();
        store.apply("", Event::ListEnded { keys: HashSet::new(), version });
        store
    }

    fn held(store: &Store<Pod>) -> Vec<(&str, u64)> {
        store.iter().map(|pod| (pod.id(), pod.revision_in_store())).collect()
    }

    #[test]
    fn a_lagging_watch_does_not_undo_our_own_write() {
        let mut store = synced(1);
        store.record(pod("a", "first", 3));
        assert!(store.apply("", Event::Changed(pod("a", "first", 2))).is_empty());
        assert!(store.apply("", Event::Changed(pod("a", "first", 3))).is_empty());
        assert_eq!(held(&store), [("first", 3)]);
    }

    #[test]
    fn a_late_reply_does_not_bring_back_a_deleted_object() {
        let mut store = synced(1);
        store.apply("", Event::Changed(pod("a", "first", 2)));
        store.apply("", Event::Deleted(pod("a", "first", 4)));
        assert!(store.record(pod("a", "first", 3)).is_empty());
        assert_eq!(held(&store), []);
    }

    #[test]
    fn one_namespaces_watch_says_nothing_about_another() {
        let mut store = Store::default();
        let in_quiet =
            |name, version| pod(name, name, version).edited(|it| it.metadata.namespace = Some("quiet".into()));
        store.apply("quiet", Event::ListEnded { keys: HashSet::new(), version: 1 });
        store.apply("quiet", Event::Changed(in_quiet("a", 2)));
        assert!(!store.has_listed("busy"));
        assert!(store.apply("busy", Event::ListEnded { keys: HashSet::new(), version: 9 }).is_empty());
        assert_eq!(store.record(in_quiet("b", 3)).len(), 1);
    }

    #[test]
    fn a_reused_name_is_a_deletion_and_a_creation() {
        let mut store = synced(1);
        store.apply("", Event::Changed(pod("a", "first", 2)));
        let changes = store.record(pod("a", "second", 4));
        assert!(matches!(changes[..], [Change { new: None, .. }, Change { old: None, .. }]));
        assert!(store.apply("", Event::Deleted(pod("a", "first", 3))).is_empty());
        assert_eq!(held(&store), [("second", 4)]);
    }

    #[test]
    fn a_relist_delivers_deletions_and_keeps_what_was_written_since() {
        let mut store = synced(1);
        store.apply("", Event::Changed(pod("a", "vanished", 2)));
        store.record(pod("b", "written", 9));
        let changes = store.apply("", Event::ListEnded { keys: HashSet::new(), version: 5 });
        assert_eq!(changes.iter().map(|change| change.old.as_ref().unwrap().id()).collect::<Vec<_>>(), ["vanished"]);
        assert_eq!(held(&store), [("written", 9)]);
    }
}
