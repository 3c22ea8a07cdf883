//! Reads and edits the membership table, and acts on each new view.
//!
//! A silo serves only within a lease from the last read that showed it alive. Whoever declares it
//! dead does so after that read, and waits a lease before taking over. So two silos never serve
//! one grain, even if the first was only paused or cut off.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, Notify},
    time::{sleep, timeout},
};

use super::{
    Request, Response, census, detector,
    view::{Member, Status, View},
};
use crate::{
    Ending,
    node::Node,
    observe::Event,
    storage::{Batch, ETag, MEMBERSHIP_KEY, StorageError, format},
    time::{RoughClock, Uptime, retry_delay},
    transport::NodeId,
};

/// How often an edit is tried while other silos keep changing the table first.
const EDIT_ATTEMPTS: u32 = 32;

#[derive(Default)]
pub(crate) struct Membership {
    /// Held across each read and edit, so that what comes back is the latest truth.
    table: Mutex<Table>,
    stale: Notify,
    /// Wakes whoever waits for a new view or for the directory to settle.
    pub changed: Notify,
}

#[derive(Default)]
struct Table {
    view: View,
    etag: Option<ETag>,
    /// Whether this node should find itself in the table.
    joined: bool,
}

impl Membership {
    /// Asks for the table to be read soon.
    pub fn hurry(&self) {
        self.stale.notify_one();
    }

    /// Waits before a retry, but no longer than until the cluster changes.
    pub async fn pause(&self, attempt: u32) {
        let _ = timeout(retry_delay(attempt), self.changed.notified()).await;
    }
}

impl Node {
    pub async fn join(self: &Arc<Self>) -> Result<(), StorageError> {
        let kinds = self.kinds().into_iter().filter(|kind| kind.code.is_some());
        let me = Member {
            id: self.id.clone(),
            status: Status::Active,
            kinds: kinds.map(|kind| kind.name.to_string()).collect(),
            lease: self.options.lease,
            accusers: Vec::new(),
        };
        // Whoever had this address before has certainly ended.
        self.edit_view(|view| {
            view.members.retain(|member| member.id.address != me.id.address);
            view.members.push(me.clone());
        })
        .await
    }

    pub async fn begin_leaving(self: &Arc<Self>) -> Result<(), StorageError> {
        self.edit_view(|view| {
            if let Some(me) = view.member_mut(&self.id).filter(|me| me.status == Status::Active) {
                me.status = Status::Leaving;
            }
        })
        .await
    }

    /// Leaves the table, and waits until the other nodes know, so that they send nothing more.
    pub async fn leave(self: &Arc<Self>) -> Result<(), StorageError> {
        self.edit_view(|view| view.remove(&self.id)).await?;
        let left_at = self.view_version();
        let farewells = self.peers.all().into_iter().map(|peer| async move {
            for attempt in 0..EDIT_ATTEMPTS {
                match peer.ask(Request::Probe, self.options.probe_timeout).await {
                    Ok(Response::Alive { view, .. }) if view < left_at => {
                        sleep(retry_delay(attempt)).await;
                    }
                    _ => break,
                }
            }
        });
        futures::future::join_all(farewells).await;
        Ok(())
    }

    pub async fn keep_view_fresh(self: Arc<Self>) {
        let mut failures = 0;
        loop {
            let period = self.options.lease / 2;
            let wait = if failures == 0 { period } else { retry_delay(failures).min(period) };
            let _ = timeout(wait, self.membership.stale.notified()).await;
            match self.refresh_view().await {
                Ok(()) => failures = 0,
                Err(error) => {
                    if failures == 0 {
                        tracing::warn!(%error, "the membership table cannot be read");
                    }
                    failures = failures.saturating_add(1);
                }
            }
        }
    }

    pub async fn refresh_view(self: &Arc<Self>) -> Result<(), StorageError> {
        self.read_table(&mut *self.membership.table.lock().await).await.map(drop)
    }

    /// Returns when the read began.
    async fn read_table(self: &Arc<Self>, table: &mut Table) -> Result<Uptime, StorageError> {
        let (began, storage) = (self.uptime(), self.provider(0)?);
        let row = self.within_lease(storage.read(MEMBERSHIP_KEY)).await?;
        let etag = row.as_ref().map(|row| row.etag);
        if etag != table.etag {
            let view = row.map(|row| format::decode("the membership table", &row.value));
            (table.view, table.etag) = (view.transpose()?.unwrap_or_default(), etag);
        }
        if table.joined && !table.view.is_alive(&self.id) {
            tracing::error!(silo = %self.id, "the cluster has declared this silo dead");
            self.observe(|| Event::Evicted);
            self.end(Ending::Evicted);
            return Err(StorageError::Fenced);
        }
        self.adopt(table, began);
        Ok(began)
    }

    /// An answer that takes longer than the lease is of no use, and must not hold up the next read.
    async fn within_lease<T>(
        &self,
        operation: impl Future<Output = Result<T, StorageError>>,
    ) -> Result<T, StorageError> {
        let result = timeout(self.options.lease, operation).await;
        result.unwrap_or_else(|_| Err(StorageError::unavailable("it did not answer in time")))
    }

    pub(super) async fn edit_view(
        self: &Arc<Self>,
        edit: impl Fn(&mut View),
    ) -> Result<(), StorageError> {
        let mut attempt = 0;
        loop {
            match self.try_edit(&edit).await {
                Err(StorageError::Conflict(_) | StorageError::Unavailable(_))
                    if attempt < EDIT_ATTEMPTS =>
                {
                    let jitter = (self.random() % 1000) as f64 / 1000.0;
                    sleep(retry_delay(attempt).mul_f64(jitter)).await;
                    attempt += 1;
                }
                result => return result,
            }
        }
    }

    async fn try_edit(self: &Arc<Self>, edit: impl Fn(&mut View)) -> Result<(), StorageError> {
        let mut table = self.membership.table.lock().await;
        let began = self.read_table(&mut table).await?;
        let mut view = table.view.clone();
        edit(&mut view);
        let is_news = !view.has_same_roster(&table.view);
        if view != table.view {
            view.version += u64::from(is_news);
            // Even if the reply is lost, a silo that removes itself has not been evicted.
            table.joined &= view.is_alive(&self.id);
            let (etag, storage) = (ETag(self.random()), self.provider(0)?);
            let mut batch = Batch::new(etag);
            batch.check(MEMBERSHIP_KEY, table.etag).put(MEMBERSHIP_KEY, format::encode(&view)?);
            self.within_lease(storage.commit(batch)).await?;
            (table.view, table.etag) = (view, Some(etag));
        }
        table.joined = table.view.is_alive(&self.id);
        self.adopt(&table, began);
        if is_news {
            // Every frame carries its sender's view version, which makes the receiver read.
            self.peers.all().iter().for_each(|peer| peer.notify(Request::Probe));
        }
        Ok(())
    }

    fn adopt(self: &Arc<Self>, table: &Table, read_at: Uptime) {
        let (old, view) = (self.directory(), &table.view);
        if view.version != old.view.version || !view.has_same_roster(&old.view) {
            let directory = Arc::new(old.succeeded_by(view.clone()));
            self.set_directory(directory.clone());
            self.announce(&old.view, view);
            if view.status(&self.id) == Some(Status::Active) {
                self.tasks.spawn(census::settle(self.clone(), directory));
                self.agenda.reload_soon();
            }
        }
        if view.is_alive(&self.id) {
            self.extend_lease(read_at.after(self.options.lease));
        }
    }

    fn announce(self: &Arc<Self>, old: &View, view: &View) {
        let active = || view.active().map(|member| member.id.clone()).collect();
        self.observe(|| Event::ViewChanged { version: view.version, active: active() });
        tracing::debug!(node = %self.id, version = view.version, "adopted a membership view");
        for lost in old.alive().filter(|id| **id != self.id && !view.is_alive(id)) {
            self.peers.get(self, lost).abandon_requests();
        }
        let (was_member, is_member) = (old.is_alive(&self.id), view.is_alive(&self.id));
        for member in view.members.iter().filter(|member| is_member && member.id != self.id) {
            let before = old.status(&member.id).filter(|_| was_member);
            if member.status == Status::Dead && before != Some(Status::Dead) {
                self.tasks.spawn(self.clone().bury(member.id.clone(), member.lease));
            } else if before.is_none() {
                self.tasks.spawn(detector::watch(self.clone(), self.peers.get(self, &member.id)));
            }
        }
    }

    /// Removes a dead silo from the table, once it can no longer be serving.
    async fn bury(self: Arc<Self>, dead: NodeId, lease: Duration) {
        // The margin allows for clocks that run at different rates.
        sleep(lease + lease / 50 + RoughClock::ERROR).await;
        while self.edit_view(|view| view.remove(&dead)).await.is_err() {
            sleep(lease / 4).await;
        }
    }
}
