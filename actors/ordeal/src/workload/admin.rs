//! What an operator does. Any of it may be refused while faults last, or on a local tree.

use grainery_replication::TreeStatus;
use grainery_tree::{KeyRange, Result};

use crate::{coverage::Path, evidence::Fact, scenario::SITE_NAMES, world::Door};

impl Door<'_> {
    pub(crate) async fn status(&self) -> Result<Option<TreeStatus>> {
        let began = self.now();
        let status = async { self.replicator()?.status(&self.plan().name).await };
        let Ok(status) = status.await else { return self.tree.stats().await.map(|_| None) };
        self.file(began, Fact::Claimed((&status.stats.vector).into()));
        self.file(began, Fact::Weighed { unfolded_bytes: status.stats.unfolded_bytes });
        for shipper in &status.peers {
            let peer = SITE_NAMES.iter().position(|name| *name == shipper.site);
            let peer = peer.expect("a site of the scenario");
            self.file(began, Fact::Cursor { peer, marks: (&shipper.acked).into() });
        }
        Ok(Some(status))
    }

    pub(crate) async fn verify(&self, peer: usize) -> Result<()> {
        let began = self.now();
        let verify = async { self.replicator()?.verify(&self.plan().name, SITE_NAMES[peer]).await };
        if verify.await.is_ok_and(|found| found.conclusive && !found.differing.is_empty()) {
            self.file(began, Fact::Differed { peer });
        }
        Ok(())
    }

    /// Nothing is damaged, so a repair must change nothing.
    pub(super) async fn repair(&self, peer: usize, range: KeyRange) -> Result<()> {
        let (name, peer) = (&self.plan().name, SITE_NAMES[peer]);
        if async { self.replicator()?.repair(name, peer, vec![range]).await }.await.is_ok() {
            self.world.evidence.reached(Path::Repair);
        }
        Ok(())
    }

    pub(super) async fn reseed(&self, peer: usize) -> Result<()> {
        _ = async { self.replicator()?.reseed(&self.plan().name, SITE_NAMES[peer]).await }.await;
        Ok(())
    }
}
