//! A network between the nodes of one process.

use std::{collections::BTreeMap, io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::RwLock;
use tokio::sync::mpsc;

use super::{Congested, Endpoint, Inbox, NodeId, Refusal, Transport};

const QUEUE_FRAMES: usize = 65_536;

/// Connects silos and clients in one process.
///
/// ```
/// use std::sync::Arc;
/// use grainery_runtime::{Silo, storage::Memory, transport::InProcess};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), grainery_runtime::StartError> {
/// let network = InProcess::default();
/// let builder = Silo::builder().storage(Arc::new(Memory::default()));
/// let first = builder.clone().transport(network.at("first")).start().await?;
/// let second = builder.transport(network.at("second")).start().await?;
/// assert_eq!(second.members(), [first.id(), second.id()]);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
pub struct InProcess(Arc<RwLock<BTreeMap<NodeId, mpsc::Sender<Arrival>>>>);

enum Arrival {
    Frame(NodeId, Bytes),
    Bounced(NodeId, Bytes),
    Broken(NodeId),
}

impl InProcess {
    /// The transport for a node at this address.
    pub fn at(&self, address: &str) -> Arc<dyn Transport> {
        Arc::new(Port {
            network: self.clone(),
            id: NodeId { address: address.into(), generation: 0 },
        })
    }
}

struct Port {
    network: InProcess,
    id: NodeId,
}

#[async_trait]
impl Transport for Port {
    async fn bind(&self, generation: u64, inbox: Arc<dyn Inbox>) -> io::Result<Arc<dyn Endpoint>> {
        let id = NodeId { generation, ..self.id.clone() };
        let mut nodes = self.network.0.write();
        if nodes.keys().any(|other| other.address == id.address) {
            return Err(io::Error::new(io::ErrorKind::AddrInUse, format!("a node runs at {id}")));
        }
        let (sender, mut arrivals) = mpsc::channel(QUEUE_FRAMES);
        nodes.insert(id.clone(), sender);
        tokio::spawn(async move {
            while let Some(arrival) = arrivals.recv().await {
                match arrival {
                    Arrival::Frame(from, frame) => inbox.deliver(&from, frame),
                    Arrival::Bounced(to, frame) => inbox.undelivered(&to, frame, Refusal::Gone),
                    Arrival::Broken(peer) => inbox.broken(&peer),
                }
            }
        });
        Ok(Arc::new(Self { network: self.network.clone(), id }))
    }
}

#[async_trait]
impl Endpoint for Port {
    fn id(&self) -> NodeId {
        self.id.clone()
    }

    fn send(&self, to: &NodeId, frame: Bytes) -> Result<(), Congested> {
        let nodes = self.network.0.read();
        let queued = match (nodes.get(&self.id), nodes.get(to)) {
            (None, _) => Ok(()),
            (Some(_), Some(receiver)) => receiver.try_send(Arrival::Frame(self.id(), frame)),
            (Some(sender), None) => sender.try_send(Arrival::Bounced(to.clone(), frame)),
        };
        queued.map_err(|_| Congested)
    }

    async fn flush(&self) {}

    fn close(&self) {
        let mut nodes = self.network.0.write();
        if nodes.remove(&self.id).is_some() {
            // A node whose queue is full finds out by its next probe.
            nodes.values().for_each(|other| drop(other.try_send(Arrival::Broken(self.id()))));
        }
    }
}
