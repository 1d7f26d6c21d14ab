//! The one path that the leader's writes take: bounded, stopped with the lease, and fed back to the cache.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;
use tokio::{sync::Semaphore, time::Instant};

use crate::{
    api::{GameServer, ports::PortRange},
    cache::{Cache, Cached, ports::NoPorts},
    cluster::{
        Cluster, Fault, WRITE_TIMEOUT,
        lease::{Office, Tenure},
    },
};

/// Allocations have permits of their own, so they never queue behind a scale-up.
#[derive(Clone, Copy)]
pub enum Lane {
    Background,
    Allocation,
}

const PERMITS: [u32; 2] = [32, 64];
/// An allocation also queues inside the API server, behind our writes and all that they set off. So for this long after
/// one, a background write takes several permits.
const GIVE_WAY_FOR: Duration = Duration::from_secs(10);
const PERMITS_WHILE_GIVING_WAY: u32 = 8;

pub struct Writer {
    pub cluster: Cluster,
    tenure: Tenure,
    cache: Mutex<Cache>,
    permits: [Semaphore; 2],
    /// Until then a write that failed, or one of an earlier leader, may still land.
    in_doubt_until: Mutex<Instant>,
    gives_way_until: Mutex<Instant>,
}

impl Writer {
    pub fn new(cluster: Cluster, office: &Office, cache: Cache) -> Arc<Self> {
        let permits = PERMITS.map(|permits| Semaphore::new(permits as usize));
        let (tenure, in_doubt_until) = (office.tenure.clone(), Mutex::new(office.settled_at));
        Arc::new(Self {
            cluster,
            tenure,
            cache: Mutex::new(cache),
            permits,
            in_doubt_until,
            gives_way_until: Instant::now().into(),
        })
    }

    pub fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock()
    }

    /// Sends a request whose reply the cache should have, so that no pass acts twice on what it has done once.
    pub async fn write<K: Cached>(
        &self,
        request: impl Future<Output = Result<impl Into<Option<K>>, Fault>>,
    ) -> Result<(), Fault> {
        if let Some(written) = self.send(Lane::Background, request).await?.into() {
            self.cache().record(written);
        }
        Ok(())
    }

    /// Returns the object as it is stored afterwards.
    pub async fn save_if_changed<K: Cached + Serialize + PartialEq>(&self, old: &K, new: &K) -> Result<K, Fault> {
        if old == new { Ok(old.clone()) } else { self.write_and_keep(self.cluster.save(old, new)).await }
    }

    pub async fn save_status_if_changed<K: Cached + Serialize + PartialEq>(
        &self,
        old: &K,
        new: &K,
    ) -> Result<K, Fault> {
        if old == new { Ok(old.clone()) } else { self.write_and_keep(self.cluster.save_status(old, new)).await }
    }

    pub async fn write_and_keep<K: Cached>(&self, request: impl Future<Output = Result<K, Fault>>) -> Result<K, Fault> {
        let written = self.send(Lane::Background, request).await?;
        self.cache().record(written.clone());
        Ok(written)
    }

    pub async fn send<T>(&self, lane: Lane, request: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let permit = self.permits[lane as usize].acquire_many(self.weigh(lane)).await;
        if permit.is_err() || !self.tenure.holds() {
            return Err(Fault::Unavailable("this replica is no longer the leader".into()));
        }
        let outcome = request.await;
        if matches!(outcome, Err(Fault::Unavailable(_))) {
            *self.in_doubt_until.lock() = Instant::now() + WRITE_TIMEOUT;
        }
        outcome
    }

    fn weigh(&self, lane: Lane) -> u32 {
        let (mut gives_way_until, now) = (self.gives_way_until.lock(), Instant::now());
        match lane {
            Lane::Allocation => *gives_way_until = now + GIVE_WAY_FOR,
            Lane::Background if now < *gives_way_until => return PERMITS_WHILE_GIVING_WAY,
            Lane::Background => {}
        }
        1
    }

    /// Whether a write that failed may still land, so that even a list is not the whole truth.
    pub fn is_in_doubt(&self) -> bool {
        Instant::now() < *self.in_doubt_until.lock()
    }

    /// Refuses all later writes, and returns once no earlier one can land, so that a successor may list at once.
    pub async fn close(&self) {
        let drained = self.permits.iter().zip(PERMITS).map(|(lane, permits)| async move {
            let _all = lane.acquire_many(permits).await;
            lane.close();
        });
        futures::future::join_all(drained).await;
        let in_doubt_until = *self.in_doubt_until.lock();
        tokio::time::sleep_until(in_doubt_until).await;
    }

    /// Gives a server its ports, and holds them until the guard is dropped: by then the cache has the server.
    pub fn assign_ports(&self, server: &mut GameServer) -> Result<HeldPorts<'_>, NoPorts> {
        let mut cache = self.cache();
        cache.ports.assign(server)?;
        let ports = server.held_ports();
        cache.ports.hold(&ports);
        Ok(HeldPorts { writer: self, ports })
    }
}

pub struct HeldPorts<'a> {
    writer: &'a Writer,
    ports: Vec<PortRange>,
}

impl Drop for HeldPorts<'_> {
    fn drop(&mut self) {
        self.writer.cache().ports.release(&self.ports);
    }
}
