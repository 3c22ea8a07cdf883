//! The shipper's loop. It does the awaiting; the window, the pace and the relay decide.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesOrdered};
use grainery_runtime::{Client, Promise};
use grainery_tree::{LogBatch, LogQuery, Mode, Replica, model::Vector};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};

use super::{MAX_WAITING, relay::Relay};
use crate::{
    Ack, PeerStatus, Push, PushTransport, Refusal, ReplicationError, ReplicationOptions, Result,
    Route,
    error::contained,
    flow::{Pace, ShipWindow},
    hwm::{HwmStore, Report},
    metrics::ShipperMetrics,
    site::Site,
};

pub(super) enum Signal {
    PeerIsBack,
    Greet,
    Await(Vector, Promise<()>),
}

struct Answer {
    ack: Result<Ack>,
    cap: usize,
    latency: Duration,
}

pub(super) struct Pump {
    node: Client,
    site: Arc<Site>,
    options: ReplicationOptions,
    route: Route,
    mode: Mode,
    replica: Replica,
    transport: Arc<dyn PushTransport>,

    identity: Option<u64>,
    /// This site's vector, as last read.
    local: Vector,
    window: ShipWindow,
    pace: Pace,
    relay: Relay,
    flights: FuturesOrdered<BoxFuture<'static, Answer>>,
    heartbeat_at: Instant,
    linger_until: Instant,
    greeting: bool,
    /// Whether the last heartbeat went unanswered.
    is_cut_off: bool,

    signals: mpsc::Receiver<Signal>,
    waiters: Vec<(Vector, Promise<()>)>,
    reports: watch::Sender<Option<Report>>,
    status: Arc<Mutex<PeerStatus>>,
    metrics: ShipperMetrics,
}

impl Pump {
    pub(super) fn new(
        node: Client,
        site: Arc<Site>,
        tree: &str,
        peer: &str,
        signals: mpsc::Receiver<Signal>,
        reports: watch::Sender<Option<Report>>,
        status: Arc<Mutex<PeerStatus>>,
    ) -> Result<Self> {
        site.require_peer(peer)?;
        let options = site.options(tree)?.clone();
        Ok(Self {
            route: Route::new(tree, &site.name, peer),
            mode: site.trees.options(tree).mode,
            replica: Replica::open(&node, tree)?,
            transport: site.pushes.clone().ok_or(ReplicationError::NotSetUp)?,
            identity: None,
            local: Vector::default(),
            window: ShipWindow::new(Vector::default()),
            pace: Pace::new(&options, node.random()),
            relay: Relay::new(site.trees.site_id(), options.relay_after),
            flights: FuturesOrdered::new(),
            heartbeat_at: Instant::now(),
            linger_until: Instant::now(),
            greeting: true,
            is_cut_off: false,
            signals,
            waiters: Vec::new(),
            reports,
            status,
            metrics: site.metrics.shipper(tree, peer),
            node,
            site,
            options,
        })
    }

    pub(super) async fn run(mut self) {
        loop {
            self.publish();
            if let Err(error) = self.step().await {
                self.window.stop();
                self.stumble(error);
            }
        }
    }

    async fn step(&mut self) -> Result<()> {
        let now = Instant::now();
        let lingers = self.linger_until > now && self.waiters.is_empty();
        let held_until = self.pace.held_until(now).max(lingers.then_some(self.linger_until));
        if held_until.is_none() && self.window.is_stopped() && self.flights.is_empty() {
            return self.probe().await;
        }
        let may_send = held_until.is_none() && self.window.has_room(self.pace.window());
        let (replica, query) = (self.replica.clone(), self.query(now));
        tokio::select! {
            biased;
            Some(answer) = self.flights.next() => self.take(answer),
            Some(signal) = self.signals.recv() => self.obey(signal),
            batch = replica.read_log(query), if may_send => return self.ship(batch?).await,
            () = sleep_until(held_until.unwrap_or(now)), if held_until.is_some() => {}
        }
        Ok(())
    }

    /// Waits on the log itself, so a write wakes the pump and an idle one has a single timer.
    fn query(&self, now: Instant) -> LogQuery {
        LogQuery {
            after: self.window.sent().clone(),
            // While nothing is being watched, other sites' records must wake the pump too.
            relay: self.relay.check_at().is_none(),
            max_records: self.pace.batch_size(),
            max_bytes: self.options.ship_batch_bytes,
            wait: match self.flights.is_empty() {
                true => self.next_heartbeat().saturating_duration_since(now),
                false => self.options.heartbeat_interval,
            },
        }
    }

    fn next_heartbeat(&self) -> Instant {
        self.relay.check_at().map_or(self.heartbeat_at, |check| check.min(self.heartbeat_at))
    }

    async fn ship(&mut self, batch: LogBatch) -> Result<()> {
        let now = Instant::now();
        self.local.clone_from(&batch.vector);
        let was_watching = self.relay.check_at().is_some();
        self.relay.notice(&self.local, self.window.sent(), now);
        if !was_watching && self.relay.check_at().is_some() {
            // The batch may hold other sites' records, which the peer is probably getting anyway.
            return Ok(());
        }
        if batch.fell_off {
            self.window.stop();
        } else if batch.count > 0 {
            let cap = self.pace.batch_size();
            let ack = self.send(batch.records, batch.count, batch.floor);
            let answer = move |ack| Answer { ack, cap, latency: now.elapsed() };
            self.flights.push_back(ack.map(answer).boxed());
            self.window.send(batch.through);
            if self.window.sent().covers(&self.relay.offered(&self.local)) {
                self.linger_until = now + self.options.ship_linger;
            }
        } else if self.flights.is_empty() && now >= self.next_heartbeat() {
            self.heartbeat(batch.floor).await?;
        }
        Ok(())
    }

    fn send(
        &mut self,
        records: Bytes,
        count: usize,
        floor: Vector,
    ) -> BoxFuture<'static, Result<Ack>> {
        let push = Push {
            route: self.route.clone(),
            identity: self.identity.unwrap_or_default(),
            mode: self.mode,
            greeting: records.is_empty() && std::mem::take(&mut self.greeting),
            records,
            count: count as u64,
            vector: self.local.clone(),
            floor,
            relaying: self.relay.is_on(),
        };
        let (transport, limit) = (self.transport.clone(), self.options.peer_timeout);
        contained(async move { timeout(limit, transport.push(push)).await? }).boxed()
    }

    /// Finds out where to resume, at the start and after any failure. Asking with a heartbeat also
    /// keeps an outage from shrinking the batch size more than once.
    async fn probe(&mut self) -> Result<()> {
        if self.identity.is_none() {
            let store = self.node.grain::<HwmStore>(&self.route.tree);
            let (identity, cursor) = store.join(self.route.to.clone()).await?;
            self.identity = Some(identity);
            self.window = ShipWindow::new(cursor);
        }
        let stats = self.replica.stats().await?;
        self.local = stats.vector;
        self.publish();
        self.heartbeat(stats.floor).await
    }

    async fn heartbeat(&mut self, floor: Vector) -> Result<()> {
        let announced = self.relay.offered(&floor);
        let ack = self.send(Bytes::new(), 0, floor).await;
        let was_cut_off = std::mem::replace(&mut self.is_cut_off, ack.is_err());
        let ack = ack?;
        self.window.resume(ack.vector.clone());
        if was_cut_off {
            // The peer's pushes to this site are probably backing off too.
            self.greet();
        }
        self.heard(&ack);
        if !self.local.covers(&ack.vector.only(self.site.trees.site_id())) {
            self.guard_against_rollback(&ack.vector).await?;
        }
        let fell_off = (!ack.vector.covers(&announced)).then_some(Refusal::FellOff);
        if let Some(refusal) = ack.refusal.or(fell_off) {
            return Err(ReplicationError::Refused(refusal));
        }
        // With records still to send, only their ack shows that the trouble is over.
        if ack.vector.covers(&self.relay.offered(&self.local)) {
            self.pace.recovered();
            self.set_problem(None);
        }
        Ok(())
    }

    /// If the peer has more of the current origin than this site, storage was put back under a
    /// running silo, and new writes would be taken for duplicates.
    async fn guard_against_rollback(&mut self, peer: &Vector) -> Result<()> {
        let stats = self.replica.stats().await?;
        if peer.get(stats.origin) > stats.vector.get(stats.origin) {
            tracing::warn!(tree = self.route.tree, "storage has lost writes that a peer holds");
            self.replica.renew_origin().await?;
        }
        Ok(())
    }

    fn take(&mut self, Answer { ack, cap, latency }: Answer) {
        let was_stopped = self.window.is_stopped();
        let taken = ack.as_ref().ok().filter(|ack| ack.refusal.is_none());
        let passed = self.window.answer(taken.map(|ack| &ack.vector));
        if let Ok(ack) = &ack {
            self.heard(ack);
        }
        if passed {
            self.pace.batch_acked(latency);
            self.metrics.acked(cap, latency);
            self.set_problem(None);
        } else if !was_stopped {
            match ack.map(|ack| ack.refusal.unwrap_or(Refusal::Gap)) {
                // The peer needs a third site's records first. That is no sign of congestion.
                Ok(Refusal::Gap) if !self.relay.is_on() => {
                    self.relay.start(&self.local, Instant::now());
                }
                failure => {
                    self.pace.batch_failed();
                    self.stumble(failure.map_or_else(|error| error, ReplicationError::Refused));
                }
            }
        }
    }

    fn heard(&mut self, ack: &Ack) {
        let now = Instant::now();
        let cursor = self.window.cursor();
        self.pace.hinted(ack.hints, now);
        self.relay.heard(&self.local, cursor, now);
        self.heartbeat_at = now + self.options.heartbeat_interval;
        for (_, waiter) in self.waiters.extract_if(.., |(wanted, _)| cursor.covers(wanted)) {
            waiter.resolve(Ok(()));
        }
        let report = Some(Report { vector: cursor.clone(), peers: ack.peers.clone() });
        self.reports.send_if_modified(|last| std::mem::replace(last, report) != *last);
        let mut status = self.status.lock();
        status.hints = ack.hints;
        status.last_ack = Some(self.node.now());
    }

    fn obey(&mut self, signal: Signal) {
        self.heartbeat_at = Instant::now();
        match signal {
            Signal::PeerIsBack => self.pace.recovered(),
            Signal::Greet => {
                self.pace.recovered();
                self.greet();
            }
            Signal::Await(vector, waiter) => {
                self.waiters.retain(|(_, waiter)| !waiter.is_abandoned());
                if self.waiters.len() == MAX_WAITING {
                    self.waiters.remove(0);
                }
                self.waiters.push((vector, waiter));
            }
        }
    }

    /// Has the next push be a heartbeat that ends the peer's backoff.
    fn greet(&mut self) {
        self.greeting = true;
        self.window.stop();
    }

    fn stumble(&mut self, error: ReplicationError) {
        self.pace.back_off(Instant::now());
        self.set_problem(Some(error));
    }

    fn set_problem(&mut self, problem: Option<ReplicationError>) {
        let Route { tree, to: peer, .. } = &self.route;
        let mut status = self.status.lock();
        match &problem {
            _ if problem == status.problem => return,
            Some(error) => tracing::warn!(tree, peer, %error, "shipping is held up"),
            None => tracing::info!(tree, peer, "shipping has resumed"),
        }
        status.problem = problem;
    }

    fn publish(&mut self) {
        let mut status = self.status.lock();
        status.acked.clone_from(self.window.cursor());
        status.in_flight = self.window.in_flight();
        status.window = self.pace.window();
        status.batch_size = self.pace.batch_size();
        status.relaying = self.relay.is_on();
        status.compare_with(&self.local);
        self.metrics.set(status.in_flight, status.lag);
    }
}
