//! Carries the runtime's frames over the simulated network, failing the way TCP does.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::transport::{Congested, Endpoint, Inbox, NodeId, Refusal, Transport};
use parking_lot::Mutex;

use super::Network;
use crate::SiloId;

/// The addresses of one cluster.
pub(crate) struct Lan {
    network: Arc<Network>,
    ports: Mutex<BTreeMap<Arc<str>, Port>>,
}

struct Port {
    host: SiloId,
    bound: Option<Binding>,
}

struct Binding {
    generation: u64,
    inbox: Arc<dyn Inbox>,
    /// Who hears of it when this node goes away.
    peers: BTreeSet<SiloId>,
}

impl Lan {
    pub(crate) fn new(network: Arc<Network>) -> Arc<Self> {
        Arc::new(Self { network, ports: Mutex::default() })
    }

    fn inbox(&self, node: &NodeId) -> Option<Arc<dyn Inbox>> {
        let ports = self.ports.lock();
        let bound = ports.get(&node.address)?.bound.as_ref()?;
        (bound.generation == node.generation).then(|| bound.inbox.clone())
    }

    /// Tells whatever runs on `host` that its connection to `gone` has broken.
    fn reset(self: &Arc<Self>, gone: &Connection, host: SiloId) {
        let (lan, peer) = (self.clone(), gone.id.clone());
        self.network.signal(gone.host, host, move || {
            let ports = lan.ports.lock();
            let port = ports.values().find(|port| port.host == host);
            let inbox = port.and_then(|port| Some(port.bound.as_ref()?.inbox.clone()));
            drop(ports);
            if let Some(inbox) = inbox {
                inbox.broken(&peer);
            }
        });
    }
}

/// One host's place on its cluster's network.
pub(crate) struct Socket {
    pub(crate) lan: Arc<Lan>,
    pub(crate) host: SiloId,
}

#[async_trait]
impl Transport for Socket {
    async fn bind(&self, generation: u64, inbox: Arc<dyn Inbox>) -> io::Result<Arc<dyn Endpoint>> {
        let id = NodeId { address: self.host.to_string().into(), generation };
        let bound = Some(Binding { generation, inbox, peers: BTreeSet::new() });
        let port = Port { host: self.host, bound };
        let _replaced = self.lan.ports.lock().insert(id.address.clone(), port);
        Ok(Arc::new(Connection { lan: self.lan.clone(), host: self.host, id }))
    }
}

#[derive(Clone)]
struct Connection {
    lan: Arc<Lan>,
    host: SiloId,
    id: NodeId,
}

impl Connection {
    /// Finds the host at `to`'s address, and connects to it unless it refuses.
    fn dial(&self, to: &NodeId) -> (SiloId, Option<Refusal>) {
        let mut ports = self.lan.ports.lock();
        let Some(port) = ports.get_mut(&to.address) else {
            return (self.host, Some(Refusal::Refused));
        };
        let refusal = match &mut port.bound {
            Some(bound) if bound.generation == to.generation => {
                bound.peers.insert(self.host);
                None
            }
            Some(_) => Some(Refusal::Gone),
            None => Some(Refusal::Refused),
        };
        (port.host, refusal)
    }

    fn bounce(self, host: SiloId, to: NodeId, frame: Bytes, refusal: Refusal) {
        let network = self.lan.network.clone();
        network.signal(host, self.host, move || {
            if let Some(inbox) = self.lan.inbox(&self.id) {
                inbox.undelivered(&to, frame, refusal);
            }
        });
    }
}

#[async_trait]
impl Endpoint for Connection {
    fn id(&self) -> NodeId {
        self.id.clone()
    }

    fn send(&self, to: &NodeId, frame: Bytes) -> Result<(), Congested> {
        if self.lan.inbox(&self.id).is_none() {
            return Ok(());
        }
        let (host, refusal) = self.dial(to);
        let (network, sender, to) = (&self.lan.network, self.clone(), to.clone());
        if let Some(refusal) = refusal {
            network.signal(self.host, host, move || sender.bounce(host, to, frame, refusal));
            return Ok(());
        }
        network.send(self.host, host, move || {
            if let Some(inbox) = sender.lan.inbox(&to) {
                inbox.deliver(&sender.id, frame);
            }
        })
    }

    /// A frame is on the wire as soon as it is sent.
    async fn flush(&self) {}

    fn close(&self) {
        let mut ports = self.lan.ports.lock();
        let port = ports.get_mut(&self.id.address);
        let ours = |bound: &mut Binding| bound.generation == self.id.generation;
        let closed = port.and_then(|port| port.bound.take_if(ours));
        drop(ports);
        for peer in closed.into_iter().flat_map(|bound| bound.peers) {
            self.lan.reset(self, peer);
        }
    }
}
