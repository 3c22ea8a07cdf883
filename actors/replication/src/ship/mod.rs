//! The shipper grain: one for each tree and peer, so that a slow peer never delays another.

mod pump;
mod relay;

use std::{sync::Arc, time::Duration};

use grainery_runtime::{Context, Deferred, Grain, GrainOptions};
use grainery_tree::model::Vector;
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use self::pump::{Pump, Signal};
use crate::{
    PeerStatus, Result,
    hwm::{HwmStore, HwmStoreRef, Report},
    site::Site,
};

/// The least time between two stores of a cursor.
const CURSOR_INTERVAL: Duration = Duration::from_secs(1);

/// The most signals that wait for the pump, and the most callers that wait for an ack.
const MAX_WAITING: usize = 1024;

#[derive(Grain)]
#[grain(name = "shipper", key = (String, String), options = Self::tune)]
pub(crate) struct Shipper {
    ctx: Context<Self>,
    #[inject]
    site: Arc<Site>,
    status: Arc<Mutex<PeerStatus>>,
    signals: Option<mpsc::Sender<Signal>>,
}

impl Shipper {
    fn tune(options: &mut GrainOptions) {
        options.idle_timeout = Duration::MAX;
    }
}

#[grainery::methods]
impl Shipper {
    #[on_activate]
    async fn activated(&mut self) -> grainery::Result<()> {
        if let Err(error) = self.start_pump() {
            self.status.lock().problem = Some(error);
        }
        Ok(())
    }

    /// Activating it is all that is wanted.
    #[one_way]
    pub(crate) fn wake(&mut self) {}

    /// The peer has started, reconnected or been re-seeded, so any backoff is needless.
    #[one_way]
    pub(crate) fn peer_is_back(&mut self) {
        self.signal(Signal::PeerIsBack);
    }

    /// This site has been re-seeded, and the peer should hear of it.
    #[one_way]
    pub(crate) fn greet(&mut self) {
        self.signal(Signal::Greet);
    }

    /// Returns once the peer has acknowledged `vector`.
    pub(crate) fn acknowledged(&mut self, vector: Vector) -> Deferred<()> {
        let (promise, reply) = Deferred::new();
        self.signal(Signal::Await(vector, promise));
        reply
    }

    pub(crate) fn status(&self) -> PeerStatus {
        self.status.lock().clone()
    }

    fn start_pump(&mut self) -> Result<()> {
        let (tree, peer) = self.ctx.key();
        self.status.lock().site = peer.clone();
        let (signals, inbox) = mpsc::channel(MAX_WAITING);
        let (reports, latest) = watch::channel(None);
        let (node, site, status) = (self.ctx.client(), self.site.clone(), self.status.clone());
        let pump = Pump::new(node, site, tree, peer, inbox, reports, status)?;
        self.ctx.spawn(pump.run());
        self.ctx.spawn(store_cursors(self.ctx.grain::<HwmStore>(tree), peer.clone(), latest));
        self.signals = Some(signals);
        Ok(())
    }

    fn signal(&self, signal: Signal) {
        // A dropped greeting only delays shipping, and a dropped promise fails its caller.
        if let Some(signals) = &self.signals {
            let _ = signals.try_send(signal);
        }
    }
}

/// Stores the cursor behind the pump's back. A stale one costs nothing but log, since a shipper
/// begins by asking its peer.
async fn store_cursors(
    store: HwmStoreRef,
    peer: String,
    mut latest: watch::Receiver<Option<Report>>,
) {
    while latest.changed().await.is_ok() {
        let Some(report) = latest.borrow_and_update().clone() else { continue };
        if store.report(peer.clone(), report).await.is_err() {
            latest.mark_changed();
        }
        tokio::time::sleep(CURSOR_INTERVAL).await;
    }
}
