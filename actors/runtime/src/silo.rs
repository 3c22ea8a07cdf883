//! A running node, and the ways in which it ends.

use std::{ops::Deref, sync::Arc};

use tokio::time::{sleep, timeout};

use crate::{
    Client, DeactivationReason, GrainId, Result, SiloBuilder,
    activation::{Wake, close_all},
    call::call_encoded,
    cluster::Status,
    node::Node,
    storage::StorageError,
    time::{Uptime, retry_delay},
};

/// How a node ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// By [`Silo::stop`].
    Stopped,
    /// By [`Silo::kill`], or by being dropped.
    Killed,
    /// The cluster declared it dead. Start a new silo in its place.
    Evicted,
}

/// A running node. It dereferences to a [`Client`], and dropping it kills it.
#[derive(Debug)]
#[must_use = "dropping a silo kills it"]
pub struct Silo(Client);

impl Silo {
    /// Begins to describe a node.
    pub fn builder() -> SiloBuilder {
        SiloBuilder::default()
    }

    pub(crate) fn new(node: Arc<Node>) -> Self {
        Self(Client { node })
    }

    /// A handle for calling grains through this node.
    pub fn client(&self) -> Client {
        self.0.clone()
    }

    /// Runs every grain's deactivation hook, hands their calls to other silos and leaves the
    /// cluster. Whatever is not done by [`stop_timeout`](crate::SiloOptions::stop_timeout) is
    /// abandoned, as in a crash.
    pub async fn stop(&self) {
        if self.node.begin_stopping() {
            // On a task of the node's own, so that it is finished even if this future is dropped.
            let node = self.node.clone();
            self.spawn(async move {
                match timeout(node.options.stop_timeout, wind_down(&node)).await {
                    Ok(Ok(())) => {}
                    Ok(Err(error)) => {
                        tracing::warn!(%error, "the silo could not leave the cluster")
                    }
                    Err(_) => tracing::warn!("the silo did not stop in time"),
                }
                node.end(Ending::Stopped);
            });
        }
        self.ended().await;
    }

    /// Ends the node as a crash would: no hook runs, and it writes and sends nothing more.
    pub fn kill(&self) {
        self.node.end(Ending::Killed);
    }

    /// Waits until the node has ended.
    pub async fn ended(&self) -> Ending {
        self.node.tasks.ended().await;
        self.ending().unwrap_or(Ending::Killed)
    }

    /// How the node ended, or `None` while it runs.
    pub fn ending(&self) -> Option<Ending> {
        self.node.ending()
    }

    /// Freezes every task and turn, as a suspended process is frozen.
    pub fn pause(&self) {
        self.node.tasks.pause();
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.node.set_rough_clock();
        self.node.tasks.resume();
    }

    /// The grains that are active here, in order.
    pub fn activations(&self) -> Vec<GrainId> {
        let active =
            self.node.slots().into_iter().filter(|slot| slot.state.lock().turns.is_active());
        let mut grains: Vec<_> = active.map(|slot| slot.id()).collect();
        grains.sort();
        grains
    }

    /// Whether the grain is active here.
    pub fn hosts(&self, grain: &GrainId) -> bool {
        self.node.hosted_slot(grain).is_some_and(|slot| slot.state.lock().turns.is_active())
    }

    /// Deactivates every grain that is here now, and waits for that.
    pub async fn deactivate_all(&self) {
        close_all(self.node.slots(), DeactivationReason::Requested, |_| true).await;
    }

    /// Activates a grain here without asking the directory, so that a test can have two
    /// activations. Calls made through this silo go to the one here.
    pub async fn force_activation(&self, grain: &GrainId) -> Result<()> {
        let slot = self.node.known_slot(grain)?;
        let mut attempt = 0;
        // A look-up that is under way would overrule this.
        while !slot.state.lock().claim_if_cold() && !self.node.has_ended() {
            sleep(retry_delay(attempt)).await;
            attempt += 1;
        }
        call_encoded::<Wake>(&slot, ()).await.map(drop)
    }
}

async fn wind_down(node: &Arc<Node>) -> std::result::Result<(), StorageError> {
    if node.directory().view.status(&node.id) == Some(Status::Active) {
        node.begin_leaving().await?;
        close_all(node.slots(), DeactivationReason::SiloStopping, |_| true).await;
        // It hosts nothing now, and only passes calls on.
        node.extend_lease(Uptime::NEVER);
        node.leave().await?;
    }
    let mut attempt = 0;
    let is_idle = || {
        node.peers.all().iter().all(|peer| peer.is_idle())
            && node.slots().iter().all(|slot| slot.state.lock().turns.is_cold())
    };
    while !is_idle() {
        sleep(retry_delay(attempt)).await;
        attempt += 1;
    }
    node.endpoint.flush().await;
    Ok(())
}

impl Deref for Silo {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}

impl Drop for Silo {
    fn drop(&mut self) {
        self.kill();
    }
}
