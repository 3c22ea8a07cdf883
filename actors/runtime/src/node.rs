//! What one silo or client owns. Nothing here is shared with another node.

use std::{
    collections::BTreeMap,
    mem,
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use tokio::time::Instant;

use crate::{
    Clock, Ending, Error, Fault, Filter, Grain, GrainId, GrainOptions, Metrics, Result,
    SiloOptions,
    activation::{Budget, Kind, Slot},
    builder::{Services, SiloBuilder},
    cluster::{Directory, Membership, Peers},
    observe::{Event, Observer, Point},
    reminder::Agenda,
    storage::{Storage, StorageError},
    stream::Streams,
    tasks::Tasks,
    time::{RoughClock, Uptime},
    transport::{Endpoint, NodeId},
};

pub(crate) struct Node {
    pub id: NodeId,
    pub options: SiloOptions,
    pub tasks: Arc<Tasks>,
    pub endpoint: Arc<dyn Endpoint>,
    pub clock: Arc<dyn Clock>,
    pub observer: Option<Arc<dyn Observer>>,
    pub filters: Vec<Arc<dyn Filter>>,
    pub metrics: Metrics,
    pub budget: Budget,
    pub membership: Membership,
    pub peers: Peers,
    pub agenda: Agenda,
    pub streams: Streams,
    pub services: RwLock<Services>,
    /// The default provider comes first. They are let go at the end, so that a stray reference to
    /// a grain cannot keep a data directory locked.
    providers: RwLock<Vec<(String, Arc<dyn Storage>)>>,
    kinds: RwLock<BTreeMap<&'static str, Arc<Kind>>>,
    directory: RwLock<Arc<Directory>>,
    view_version: AtomicU64,
    lease_until: AtomicU64,
    started: Instant,
    rough_clock: Option<RoughClock>,
    stopping: AtomicBool,
    ending: OnceLock<Ending>,
    rng: Mutex<ChaCha8Rng>,
    ids: AtomicU64,
}

impl Node {
    pub fn new(builder: &SiloBuilder, endpoint: Arc<dyn Endpoint>, rng: ChaCha8Rng) -> Arc<Self> {
        Arc::new_cyclic(|node| Self {
            id: endpoint.id(),
            options: builder.options.clone(),
            tasks: Tasks::new(),
            endpoint,
            clock: builder.clock.clone(),
            observer: builder.observer.clone(),
            filters: builder.filters.clone(),
            metrics: Metrics::new(node.clone()),
            budget: Budget::new(&builder.options),
            membership: Membership::default(),
            peers: Peers::default(),
            agenda: Agenda::default(),
            streams: Streams::default(),
            services: RwLock::default(),
            providers: RwLock::new(builder.providers.clone()),
            kinds: RwLock::default(),
            directory: RwLock::default(),
            view_version: AtomicU64::new(0),
            lease_until: AtomicU64::new(0),
            started: Instant::now(),
            // It reads the machine's clock, which a run that must replay cannot.
            rough_clock: builder.seed.is_none().then(RoughClock::new),
            stopping: AtomicBool::new(false),
            ending: OnceLock::new(),
            rng: Mutex::new(rng),
            ids: AtomicU64::new(0),
        })
    }

    #[inline]
    pub fn uptime(&self) -> Uptime {
        Uptime(0).after(Instant::now().saturating_duration_since(self.started))
    }

    /// The uptime to within [`RoughClock::ERROR`], for each turn to read.
    #[inline]
    pub fn rough_uptime(&self) -> Uptime {
        self.rough_clock.as_ref().map_or_else(|| self.uptime(), RoughClock::now)
    }

    /// Keeps the rough clock with tokio's, which a test may have paused or advanced.
    pub fn set_rough_clock(&self) {
        if let Some(clock) = &self.rough_clock {
            clock.set(|| self.uptime());
        }
    }

    pub fn instant(&self, at: Uptime) -> Instant {
        self.started + Duration::from_nanos(at.0)
    }

    pub fn random(&self) -> u64 {
        self.rng.lock().next_u64()
    }

    pub fn next_id(&self) -> u64 {
        self.ids.fetch_add(1, Ordering::Relaxed)
    }

    #[inline]
    pub fn observe(&self, event: impl FnOnce() -> Event) {
        if let Some(observer) = &self.observer {
            observer.event(event());
        }
    }

    pub async fn checkpoint(&self, slot: &Slot, point: Point) {
        if let Some(observer) = &self.observer {
            observer.checkpoint(&slot.id(), point).await;
        }
    }

    pub fn provider(&self, index: usize) -> std::result::Result<Arc<dyn Storage>, StorageError> {
        self.providers
            .read()
            .get(index)
            .map(|(_, storage)| storage.clone())
            .ok_or(StorageError::Fenced)
    }

    pub fn provider_named(&self, name: &str) -> Option<usize> {
        self.providers.read().iter().position(|(own, _)| own == name)
    }

    pub fn add_kind(&self, name: &'static str, make: impl FnOnce() -> Kind) -> Arc<Kind> {
        let mut kinds = self.kinds.write();
        let make = || Arc::new(make());
        if self.has_ended() { make() } else { kinds.entry(name).or_insert_with(make).clone() }
    }

    pub fn slot<G: Grain>(self: &Arc<Self>, key: &str) -> Arc<Slot> {
        if let Some(kind) = self.kinds.read().get(G::NAME) {
            return kind.slot(key);
        }
        let mut options = GrainOptions::default();
        G::options(&mut options);
        self.add_kind(G::NAME, || Kind::new(self, G::NAME, options, None)).slot(key)
    }

    /// The grain's slot, if this node has registered or called its type.
    pub fn known_slot(&self, grain: &GrainId) -> Result<Arc<Slot>> {
        let slot = self.kinds.read().get(&*grain.kind).map(|kind| kind.slot(&grain.key));
        slot.ok_or_else(|| Error::NotRun(Fault::UnknownGrain(grain.kind.to_string())))
    }

    /// The grain's slot, if this node can activate it.
    pub fn hosted_slot(&self, grain: &GrainId) -> Option<Arc<Slot>> {
        self.known_slot(grain).ok().filter(|slot| slot.kind.code.is_some())
    }

    pub fn kinds(&self) -> Vec<Arc<Kind>> {
        self.kinds.read().values().cloned().collect()
    }

    pub fn slots(&self) -> Vec<Arc<Slot>> {
        self.kinds().iter().flat_map(|kind| kind.slots()).collect()
    }

    pub fn directory(&self) -> Arc<Directory> {
        self.directory.read().clone()
    }

    pub fn set_directory(&self, directory: Arc<Directory>) {
        let mut current = self.directory.write();
        self.view_version.store(directory.view.version, Ordering::SeqCst);
        *current = directory;
        drop(current);
        self.membership.changed.notify_waiters();
    }

    #[inline]
    pub fn view_version(&self) -> u64 {
        self.view_version.load(Ordering::SeqCst)
    }

    pub fn extend_lease(&self, until: Uptime) {
        self.set_rough_clock();
        if self.lease_until.fetch_max(until.0, Ordering::AcqRel) <= self.uptime().0 {
            self.membership.changed.notify_waiters();
        }
    }

    /// The clock is read for each turn, because a process that was suspended cannot tell otherwise.
    #[inline]
    pub fn is_serving(&self, now: Uptime) -> bool {
        now.0 < self.lease_until.load(Ordering::Acquire) && !self.tasks.is_halted()
    }

    /// Waits until the silo holds its lease, or has ended. Returns the time.
    pub async fn serving(&self) -> Uptime {
        let now = self.uptime();
        if self.is_serving(now) { now } else { Box::pin(self.regain_lease()).await }
    }

    async fn regain_lease(&self) -> Uptime {
        loop {
            self.tasks.running().await;
            let mut changed = pin!(self.membership.changed.notified());
            changed.as_mut().enable();
            let now = self.uptime();
            if self.is_serving(now) {
                return now;
            } else if self.has_ended() {
                // Every deadline has passed for a node that will never serve again.
                return Uptime::NEVER;
            }
            changed.await;
        }
    }

    /// Returns whether this is the first request to stop.
    pub fn begin_stopping(&self) -> bool {
        !self.stopping.swap(true, Ordering::AcqRel)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending.get().copied()
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        self.ending.get().is_some()
    }

    /// Fences storage and the network, and drops every task and grain with no hook run.
    pub fn end(&self, ending: Ending) {
        if self.ending.set(ending).is_err() {
            return;
        }
        // Each lock is released before its contents are dropped, as that runs users' code.
        let providers = mem::take(&mut *self.providers.write());
        drop(providers);
        self.endpoint.close();
        self.tasks.end();
        let kinds = mem::take(&mut *self.kinds.write());
        kinds.values().for_each(|kind| kind.abandon());
        self.peers.abandon();
        self.streams.abandon();
        let services = mem::take(&mut *self.services.write());
        drop(services);
        self.membership.changed.notify_waiters();
    }
}
