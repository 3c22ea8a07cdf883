//! A bound node: its listener, and a task for each connection.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    task::Poll,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use grainery_runtime::transport::{Congested, Endpoint, Inbox, NodeId, Refusal};
use parking_lot::{Mutex, RwLock};
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    CLIENT_PREFIX, connection,
    handshake::{Credentials, Stream},
    outbox::Outbox,
};

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 256;

/// Between attempts to dial one node, or to accept after an error.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Node {
    this: Weak<Self>,
    credentials: Credentials,
    runtime: Handle,
    /// Where frames for each peer are queued. A task serves each outbox while it is here.
    routes: RwLock<BTreeMap<NodeId, Route>>,
    // Held here and not by the tasks, so that closing frees them at once.
    listener: Mutex<Option<TcpListener>>,
    inbox: RwLock<Option<Arc<dyn Inbox>>>,
    closed: CancellationToken,
}

struct Route {
    outbox: Arc<Outbox>,
    dialled: bool,
}

impl Node {
    pub fn start(
        credentials: Credentials,
        listener: Option<TcpListener>,
        inbox: Arc<dyn Inbox>,
    ) -> Arc<Self> {
        let node = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            credentials,
            runtime: Handle::current(),
            routes: RwLock::default(),
            listener: Mutex::new(listener),
            inbox: RwLock::new(Some(inbox)),
            closed: CancellationToken::new(),
        });
        node.spawn(Self::listen);
        node
    }

    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce(Arc<Self>) -> F) {
        let Some(task) = self.this.upgrade().map(task) else { return };
        let closed = self.closed.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                biased;
                () = closed.cancelled() => {}
                () = task => {}
            }
        });
    }

    fn tell(&self, news: impl FnOnce(&dyn Inbox)) {
        let inbox = self.inbox.read().clone();
        if let Some(inbox) = inbox {
            news(&*inbox);
        }
    }

    async fn listen(self: Arc<Self>) {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Ok(permit) = handshakes.clone().acquire_owned().await {
            let next = poll_fn(|cx| match &*self.listener.lock() {
                Some(listener) => listener.poll_accept(cx).map(Some),
                None => Poll::Ready(None),
            });
            match next.await {
                Some(Ok((socket, _))) => self.spawn(|node| node.answer(socket, permit)),
                Some(Err(error)) => {
                    tracing::warn!(%error, "could not accept a connection");
                    sleep(RETRY_PAUSE).await;
                }
                None => return,
            }
        }
    }

    async fn answer(self: Arc<Self>, socket: TcpStream, permit: OwnedSemaphorePermit) {
        let from = socket.peer_addr().ok();
        let (peer, stream) = match in_time(self.credentials.accept(socket)).await {
            Ok(accepted) => accepted,
            // Port checks connect and hang up.
            Err(error) if is_absence(&error) => return,
            Err(error) => return tracing::warn!(?from, %error, "refused a connection"),
        };
        drop(permit);
        let outbox = Arc::<Outbox>::default();
        {
            // A peer that dials again has given up its old connection. If both dialled at once,
            // each sends on its own.
            let mut routes = self.routes.write();
            if !routes.get(&peer).is_some_and(|route| route.dialled) {
                routes.insert(peer.clone(), Route { outbox: outbox.clone(), dialled: false });
            }
        }
        self.converse(&peer, stream, &outbox).await;
    }

    async fn dial(self: Arc<Self>, peer: NodeId, outbox: Arc<Outbox>) {
        loop {
            let refusal = match self.connect(&peer).await {
                Ok(stream) => return self.converse(&peer, stream, &outbox).await,
                Err(refusal) => refusal,
            };
            self.hand_back(&peer, outbox.abandon(), refusal);
            sleep(RETRY_PAUSE).await;
            let mut routes = self.routes.write();
            if outbox.is_empty() {
                routes.remove(&peer);
                return;
            }
        }
    }

    async fn connect(&self, peer: &NodeId) -> Result<Stream, Refusal> {
        if is_client(peer) {
            return Err(Refusal::Refused);
        }
        match in_time(self.credentials.dial(peer)).await {
            Ok((found, stream)) if found == *peer => return Ok(stream),
            Ok((found, _)) if found.address == peer.address => {
                // A host name can move to a new machine while the old one runs on.
                let same_socket = peer.address.parse::<SocketAddr>().is_ok();
                return Err(if same_socket { Refusal::Gone } else { Refusal::Refused });
            }
            Ok((found, _)) => tracing::warn!(%peer, %found, "another silo answers at that address"),
            Err(error) if is_absence(&error) => tracing::debug!(%peer, %error, "could not connect"),
            Err(error) => tracing::warn!(%peer, %error, "could not connect"),
        }
        // Even a closed port proves nothing: a firewall answers the same way.
        Err(Refusal::Refused)
    }

    async fn converse(&self, peer: &NodeId, stream: Stream, outbox: &Arc<Outbox>) {
        let deliver = |frame| self.tell(|inbox| inbox.deliver(peer, frame));
        let error = connection::carry(stream, outbox, deliver).await;
        tracing::debug!(%peer, %error, "a connection ended");
        {
            let mut routes = self.routes.write();
            if routes.get(peer).is_some_and(|route| Arc::ptr_eq(&route.outbox, outbox)) {
                routes.remove(peer);
            }
        }
        // What was never written gets a new connection.
        let mut unsent = outbox.abandon();
        unsent.retain(|frame| self.send(peer, frame.clone()).is_err());
        self.hand_back(peer, unsent, Refusal::Refused);
        self.tell(|inbox| inbox.broken(peer));
    }

    fn hand_back(&self, peer: &NodeId, frames: Vec<Bytes>, refusal: Refusal) {
        for frame in frames {
            self.tell(|inbox| inbox.undelivered(peer, frame, refusal));
        }
    }
}

#[async_trait]
impl Endpoint for Node {
    fn id(&self) -> NodeId {
        self.credentials.id.clone()
    }

    fn send(&self, to: &NodeId, frame: Bytes) -> Result<(), Congested> {
        // Pushing under the lock means that no frame enters an outbox after its task has left.
        if let Some(route) = self.routes.read().get(to) {
            return route.outbox.push(frame);
        }
        let mut routes = self.routes.write();
        if self.closed.is_cancelled() {
            return Ok(());
        }
        let route = routes.entry(to.clone()).or_insert_with(|| {
            let outbox = Arc::<Outbox>::default();
            self.spawn(|node| node.dial(to.clone(), outbox.clone()));
            Route { outbox, dialled: true }
        });
        route.outbox.push(frame)
    }

    async fn flush(&self) {
        let outboxes: Vec<_> = self.routes.read().values().map(|it| it.outbox.clone()).collect();
        for outbox in outboxes {
            self.closed.run_until_cancelled(outbox.emptied()).await;
        }
    }

    fn close(&self) {
        self.closed.cancel();
        self.listener.lock().take();
        self.routes.write().clear();
        // Dropped outside the lock, since dropping the inbox may close this node again.
        let inbox = self.inbox.write().take();
        drop(inbox);
    }
}

async fn in_time<T>(handshake: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(HANDSHAKE_PATIENCE, handshake).await?
}

fn is_client(node: &NodeId) -> bool {
    node.address.starts_with(CLIENT_PREFIX)
}

/// Whether nobody is there, as opposed to somebody who is set up wrongly.
fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, TimedOut, UnexpectedEof};
    matches!(
        error.kind(),
        BrokenPipe | ConnectionRefused | ConnectionReset | TimedOut | UnexpectedEof
    )
}
