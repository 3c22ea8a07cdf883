//! Carries the runtime's frames over the simulated network, failing the way TCP does.

use std::{io, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::transport::{Congested, Endpoint, Inbox, NodeId, Refusal, Transport};
use parking_lot::{Mutex, RwLock};

use super::Network;
use crate::SiloId;

/// The addresses of one cluster, each with the node that bound it last.
pub(crate) struct Lan {
    network: Arc<Network>,
    ports: RwLock<Vec<Arc<Port>>>,
}

/// One run of a node, as the network knows it.
struct Port {
    host: SiloId,
    id: NodeId,
    /// `None` once it has closed.
    open: Mutex<Option<Open>>,
}

struct Open {
    inbox: Arc<dyn Inbox>,
    /// Those who have sent to it, and so will hear when it goes away.
    peers: Vec<Arc<Port>>,
}

impl Lan {
    pub(crate) fn new(network: Arc<Network>) -> Arc<Self> {
        Arc::new(Self { network, ports: RwLock::default() })
    }
}

impl Port {
    fn tell(&self, news: impl FnOnce(&dyn Inbox)) {
        let inbox = self.open.lock().as_ref().map(|open| open.inbox.clone());
        if let Some(inbox) = inbox {
            news(&*inbox);
        }
    }

    fn accept(&self, caller: &Arc<Self>, wanted: &NodeId) -> Result<(), Refusal> {
        let mut open = self.open.lock();
        let peers = &mut open.as_mut().ok_or(Refusal::Refused)?.peers;
        if self.id.generation != wanted.generation {
            return Err(Refusal::Gone);
        }
        if !peers.iter().any(|peer| Arc::ptr_eq(peer, caller)) {
            peers.retain(|earlier| earlier.host != caller.host);
            peers.push(caller.clone());
        }
        Ok(())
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
        let open = Mutex::new(Some(Open { inbox, peers: Vec::new() }));
        let port = Arc::new(Port { host: self.host, id, open });
        let mut ports = self.lan.ports.write();
        ports.retain(|port| port.host != self.host);
        ports.push(port.clone());
        Ok(Arc::new(Bound { lan: self.lan.clone(), port }))
    }
}

struct Bound {
    lan: Arc<Lan>,
    port: Arc<Port>,
}

impl Bound {
    /// Brings a frame back after a round trip to the host that refused it.
    fn bounce(&self, host: SiloId, to: NodeId, frame: Bytes, refusal: Refusal) {
        let (network, sender) = (self.lan.network.clone(), self.port.clone());
        self.lan.network.signal(sender.host, host, move || {
            network.signal(host, sender.host, move || {
                sender.tell(|inbox| inbox.undelivered(&to, frame, refusal));
            });
        });
    }
}

#[async_trait]
impl Endpoint for Bound {
    fn id(&self) -> NodeId {
        self.port.id.clone()
    }

    fn send(&self, to: &NodeId, frame: Bytes) -> Result<(), Congested> {
        if self.port.open.lock().is_none() {
            return Ok(());
        }
        let port = self.lan.ports.read().iter().find(|port| port.id.address == to.address).cloned();
        let Some(receiver) = port else {
            self.bounce(self.port.host, to.clone(), frame, Refusal::Refused);
            return Ok(());
        };
        if let Err(refusal) = receiver.accept(&self.port, to) {
            self.bounce(receiver.host, to.clone(), frame, refusal);
            return Ok(());
        }
        let sender = self.port.clone();
        self.lan.network.send(sender.host, receiver.host, move || {
            receiver.tell(|inbox| inbox.deliver(&sender.id, frame));
        })
    }

    /// A frame is on the wire as soon as it is sent.
    async fn flush(&self) {}

    fn close(&self) {
        let closed = self.port.open.lock().take();
        for peer in closed.into_iter().flat_map(|open| open.peers) {
            let gone = self.port.clone();
            self.lan.network.signal(gone.host, peer.host, move || {
                peer.tell(|inbox| inbox.broken(&gone.id));
            });
        }
    }
}
