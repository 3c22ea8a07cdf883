//! The HWM store: what each peer is known to hold, and all that follows from it.
//!
//! A tree's own high-water marks are its log's vector, which commits with the records. The peers'
//! marks can lag without harm: an old one only keeps log and tombstones for longer.

use std::{collections::BTreeMap, sync::Arc};

use grainery_runtime::{Context, Grain, Persistent, Schedule};
use grainery_tree::{
    Replica,
    model::{Origin, SiteId, Vector},
};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::{DeadLetter, Result, ship::Shipper, site::Site};

/// What a peer's ack said of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) vector: Vector,
    pub(crate) peers: Vec<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Marks {
    identity: u64,
    /// Every peer that has a hold on the log, with its last report.
    peers: BTreeMap<String, Option<Report>>,
    dead_letters: Vec<DeadLetter>,
}

#[derive(Grain)]
#[grain(name = "hwm-store", key = String)]
pub(crate) struct HwmStore {
    ctx: Context<Self>,
    marks: Persistent<Marks>,
    #[inject]
    site: Arc<Site>,
    /// Under steady writes a peer's latest report is always ahead of this site, so reaping uses
    /// the one from the pass before.
    earlier: BTreeMap<String, Vector>,
    /// Held by the pass that is running, which can outlast many intervals.
    reaping: Arc<Mutex<()>>,
}

#[grainery::methods]
impl HwmStore {
    /// Starts the tree's shippers, and the reminders that keep it replicating.
    pub(crate) async fn start(&mut self) -> Result<()> {
        let site = self.site.clone();
        let options = site.options(self.ctx.key())?;
        self.tend().await?;
        self.ctx.remind("keepalive", Schedule::every(options.keepalive)).await?;
        Ok(self.ctx.remind("reap", Schedule::every(options.reap_interval)).await?)
    }

    /// Holds the log for a peer. Returns this site's identity and the peer's stored cursor.
    pub(crate) async fn join(&mut self, peer: String) -> Result<(u64, Vector)> {
        if !self.marks.peers.contains_key(&peer) {
            let identity = self.ctx.random();
            if !self.marks.exists() {
                self.marks.identity = identity;
            }
            self.marks.update(|marks| marks.peers.insert(peer.clone(), None)).await?;
        }
        let cursor = self.marks.peers[&peer].clone().unwrap_or_default().vector;
        self.replica()?.retain(&peer, cursor.clone()).await?;
        Ok((self.marks.identity, cursor))
    }

    /// Stores a peer's cursor, and lets the log go up to it.
    pub(crate) async fn report(&mut self, peer: String, report: Report) -> Result<()> {
        let (vector, report) = (report.vector.clone(), Some(report));
        if self.marks.peers.get(&peer) != Some(&report) {
            self.marks.update(|marks| marks.peers.insert(peer.clone(), report)).await?;
        }
        Ok(self.replica()?.retain(&peer, vector).await?)
    }

    /// Lists a dead letter. Its origin's stream stops there, so each origin has at most one.
    pub(crate) async fn list(&mut self, letter: DeadLetter) -> Result<()> {
        let place = |letter: &DeadLetter| -> (Origin, u64) { (letter.origin, letter.seq) };
        if !self.marks.dead_letters.iter().any(|listed| place(listed) == place(&letter)) {
            tracing::error!(tree = self.ctx.key(), "{letter}");
            self.marks.dead_letters.retain(|listed| listed.origin != letter.origin);
            self.marks.update(|marks| marks.dead_letters.push(letter)).await?;
        }
        Ok(())
    }

    /// The dead letters that `applied` has not passed.
    pub(crate) async fn dead_letters(&mut self, applied: Vector) -> Result<Vec<DeadLetter>> {
        self.keep_letters(|letter| applied.get(letter.origin) < letter.seq).await?;
        Ok(self.marks.dead_letters.clone())
    }

    /// A peer has said what it holds. It will never again send a record that it has lost.
    #[one_way]
    pub(crate) async fn heard(&mut self, peer: String, held: Vector) -> Result<()> {
        self.keep_letters(|letter| letter.from != peer || letter.seq <= held.get(letter.origin))
            .await
    }

    async fn keep_letters(&mut self, waits: impl Fn(&DeadLetter) -> bool) -> Result<()> {
        if !self.marks.dead_letters.iter().all(&waits) {
            self.marks.update(|marks| marks.dead_letters.retain(waits)).await?;
        }
        Ok(())
    }

    #[reminder]
    async fn keepalive(&mut self) -> grainery::Result<()> {
        self.tend().await.map_err(grainery::Error::failed)
    }

    #[reminder]
    async fn reap(&mut self) -> grainery::Result<()> {
        self.start_reaping().await.map_err(grainery::Error::failed)
    }

    /// Brings shippers and holds into line with the set-up, which a restart may have changed.
    async fn tend(&mut self) -> Result<()> {
        let (site, tree) = (self.site.clone(), self.ctx.key().clone());
        let enrolled = site.enrolled.contains_key(&tree);
        let is_former = |peer: &&String| !enrolled || !site.peers.contains(*peer);
        for peer in self.marks.peers.keys().filter(is_former).cloned().collect::<Vec<_>>() {
            self.replica()?.release(&peer).await?;
            self.marks.update(|marks| marks.peers.remove(&peer)).await?;
        }
        self.keep_letters(|letter| site.peers.contains(&letter.from)).await?;
        if !enrolled {
            self.ctx.forget("reap").await?;
            return Ok(self.ctx.forget("keepalive").await?);
        }
        for peer in &site.peers {
            self.ctx.grain::<Shipper>((&tree, peer)).wake()?;
        }
        Ok(())
    }

    async fn start_reaping(&mut self) -> Result<()> {
        let (site, tree, replica) = (self.site.clone(), self.ctx.key().clone(), self.replica()?);
        if !site.enrolled.contains_key(&tree) {
            return Ok(());
        }
        let Ok(alone) = self.reaping.clone().try_lock_owned() else { return Ok(()) };
        let local = replica.stats().await?.vector;
        let mut reports = Vec::new();
        for peer in &site.peers {
            let Some(Some(latest)) = self.marks.peers.get(peer) else { return Ok(()) };
            // A site that only the peer knows of could still hold a write that a tombstone must beat.
            if latest.peers.iter().any(|other| *other != site.name && !site.peers.contains(other)) {
                return Ok(());
            }
            let earlier = self.earlier.entry(peer.clone()).or_insert(latest.vector.clone());
            let usable = if local.covers(&latest.vector) { &latest.vector } else { &*earlier };
            let usable = usable.clone();
            if local.covers(&usable) {
                earlier.clone_from(&latest.vector);
            }
            reports.push((SiteId::of(peer), usable));
        }
        // It can take long, and cursors must not wait for it.
        self.ctx.spawn(async move {
            if let Err(error) = replica.reap(reports).await {
                tracing::warn!(tree, %error, "reaping failed, and will be tried again");
            }
            drop(alone);
        });
        Ok(())
    }

    fn replica(&self) -> Result<Replica> {
        Ok(Replica::open(&self.ctx.client(), self.ctx.key())?)
    }
}
