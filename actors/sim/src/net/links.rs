//! Requests from one cluster to another.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use grainery_runtime::Client;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

use super::{Network, route::ROUND_TRIP_BETWEEN_CLUSTERS};
use crate::{Cluster, Dice, SiloId, Sim, What};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) type Handler =
    Arc<dyn Fn(Client, String, Bytes) -> BoxFuture<'static, Bytes> + Send + Sync>;

type Reply = Result<Bytes, LinkError>;

/// One node's way to the handlers that other clusters [`serve`](crate::ClusterBuilder::serve).
///
/// Requests and replies cross the simulated network, and suffer its faults. Like a connection, a
/// node keeps to one silo of the other cluster until a request fails. Every node has its `Links`
/// as a service, so a grain can `#[inject]` them.
#[derive(Clone)]
pub struct Links {
    node: Arc<Origin>,
    timeout: Duration,
}

struct Origin {
    sim: Sim,
    host: SiloId,
    cluster: String,
    connections: Mutex<(Dice, BTreeMap<usize, SiloId>)>,
}

/// Why a request to another cluster got no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum LinkError {
    /// There is no such cluster, or it has no handler or no running silo. The handler did not run.
    #[error("the other cluster cannot be reached")]
    Unreachable,
    /// The silo ended before it replied. The handler may have run.
    #[error("the connection broke")]
    Broken,
    /// No reply came in time. The handler may have run.
    #[error("the request timed out")]
    Timeout,
}

impl Links {
    pub(crate) fn new(sim: Sim, host: SiloId, cluster: String, dice: Dice) -> Self {
        let connections = Mutex::new((dice, BTreeMap::new()));
        Self {
            node: Arc::new(Origin { sim, host, cluster, connections }),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Sets how long a request waits for its reply, which is otherwise 30 s.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sends `request` to a silo of the named cluster, and waits for its handler's reply.
    pub async fn request(&self, cluster: &str, request: Bytes) -> Result<Bytes, LinkError> {
        let Some((cluster, handler, to)) = self.connect(cluster) else {
            // A refusal takes time too, or a caller that retries at once would stop the clock.
            sleep(ROUND_TRIP_BETWEEN_CLUSTERS).await;
            return Err(LinkError::Unreachable);
        };
        let (node, sent) = (self.node.clone(), request.len());
        let (replies, mut first_reply) = mpsc::channel(1);
        let back = replies.clone();
        let network = self.node.sim.network();
        let _times_out_if_congested = network.send(node.host, to, move || {
            let network = node.sim.network().clone();
            let reply = Err(LinkError::Broken);
            let mut answer = Answer { network, from: to, to: node.host, back, reply };
            if let Some(silo) = cluster.running(to) {
                let (client, from) = (Client::clone(&silo), node.cluster.clone());
                silo.spawn(async move { answer.set(handler(client, from, request).await) });
            }
        });
        // `replies` stays open, so a lost message is a silence and not an early error.
        let reply = timeout(self.timeout, first_reply.recv()).await.ok().flatten();
        let reply = reply.unwrap_or(Err(LinkError::Timeout));
        if reply.is_err() {
            self.node.connections.lock().1.remove(&to.cluster);
        }
        let size = reply.as_ref().map(Bytes::len).map_err(|error| *error);
        self.node.sim.record(self.node.host, What::Linked { to, sent, reply: size });
        reply
    }

    fn connect(&self, name: &str) -> Option<(Cluster, Handler, SiloId)> {
        let cluster = self.node.sim.clusters().into_iter().find(|c| c.name() == name)?;
        let (handler, silos) = (cluster.handler()?, cluster.silos());
        let (dice, connections) = &mut *self.node.connections.lock();
        let index = silos.first()?.cluster;
        let kept = connections.get(&index).copied().filter(|silo| silos.contains(silo));
        let silo = kept.unwrap_or_else(|| *dice.pick(&silos));
        connections.insert(index, silo);
        Some((cluster, handler, silo))
    }
}

/// Sends its reply when dropped, so a handler that dies with its silo breaks the connection.
struct Answer {
    network: Arc<Network>,
    from: SiloId,
    to: SiloId,
    back: mpsc::Sender<Reply>,
    reply: Reply,
}

impl Answer {
    fn set(&mut self, reply: Bytes) {
        self.reply = Ok(reply);
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let (back, reply) = (self.back.clone(), self.reply.clone());
        self.network.signal(self.from, self.to, move || {
            let _only_the_first_counts = back.try_send(reply);
        });
    }
}
