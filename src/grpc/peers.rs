//! The calling side of replication.

use std::{collections::BTreeMap, fmt, sync::Arc};

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use grainery_replication::{
    Ack, Chunks, Push, PushTransport, ReplicationError, Route, SnapshotMetadata, SnapshotRequest,
    SnapshotTransport, StreamRequest, wire,
};
use grainery_tree::{
    Digests, KeyRange,
    model::{Export, ExportId},
};
use http::Uri;
use secrecy::ExposeSecret;
use tonic::{
    Request, Response, Status,
    transport::{Channel, Endpoint},
};

use super::{
    MAX_MESSAGE_BYTES, Secrets, SetupError,
    convert::each,
    http2,
    proto::lattice::{
        self, lattice_remote_snapshot_client::LatticeRemoteSnapshotClient,
        lattice_replication_client::LatticeReplicationClient,
    },
    secrets::{ORIGIN_HEADER, SECRET_HEADER, secret_header},
    status::to_replication,
};

type Result<T, E = ReplicationError> = std::result::Result<T, E>;
type Hook = Box<dyn Fn(&str, Endpoint) -> Endpoint>;

/// Pushes to other sites and pulls snapshots from them. Give it to
/// [`ReplicationBuilder::transport`](grainery_replication::ReplicationBuilder::transport).
#[derive(Clone, Debug)]
pub struct Peers {
    secrets: Secrets,
    origin: Option<String>,
    channels: Arc<BTreeMap<String, Channels>>,
}

/// Two connections, so that a push never queues behind a snapshot.
#[derive(Debug)]
struct Channels {
    address: Uri,
    push: Channel,
    snapshot: Channel,
}

impl Channels {
    fn snapshots(&self) -> LatticeRemoteSnapshotClient<Channel> {
        let stub = LatticeRemoteSnapshotClient::new(self.snapshot.clone());
        stub.max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    fn answer<T>(&self, reply: Result<Response<T>, Status>) -> Result<T> {
        reply.map(Response::into_inner).map_err(|status| to_replication(status, &self.address))
    }
}

/// Describes [`Peers`].
#[must_use = "call `build`"]
pub struct PeersBuilder {
    secrets: Secrets,
    urls: BTreeMap<String, String>,
    authority: Option<Vec<u8>>,
    allow_plaintext: bool,
    origin: Option<String>,
    hook: Hook,
}

impl PeersBuilder {
    /// Reaches a site at a URL such as `https://b.example:7401`.
    pub fn peer(mut self, site: impl Into<String>, url: impl Into<String>) -> Self {
        self.urls.insert(site.into(), url.into());
        self
    }

    /// Trusts the certificate authorities in this PEM text, in place of the system's.
    pub fn trust(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { authority: Some(pem.into()), ..self }
    }

    /// Whether `http://` URLs are allowed, over which secrets and data travel unencrypted.
    pub fn allow_plaintext(self, allow_plaintext: bool) -> Self {
        Self { allow_plaintext, ..self }
    }

    /// Names this origin in each call's header, in place of the calling site's id.
    pub fn origin(self, origin: impl Into<String>) -> Self {
        Self { origin: Some(origin.into()), ..self }
    }

    /// Changes each peer's endpoint before it is connected.
    pub fn configure(self, hook: impl Fn(&str, Endpoint) -> Endpoint + 'static) -> Self {
        Self { hook: Box::new(hook), ..self }
    }

    /// Connects to each peer when it is first called. Must be called inside a tokio runtime.
    pub fn build(self) -> Result<Peers, SetupError> {
        let mut channels = BTreeMap::new();
        for (site, url) in &self.urls {
            let unusable = |why: &dyn fmt::Display| SetupError(format!("peer `{site}`: {why}"));
            let endpoint = http2::endpoint(url, self.authority.as_deref());
            let endpoint = (self.hook)(site, endpoint.map_err(|why| unusable(&why))?);
            if http2::is_plaintext(endpoint.uri()) && !self.allow_plaintext {
                return Err(unusable(&"its address is plaintext; use https, or allow_plaintext"));
            }
            let (push, snapshot) = (endpoint.connect_lazy(), endpoint.connect_lazy());
            channels
                .insert(site.clone(), Channels { address: endpoint.uri().clone(), push, snapshot });
        }
        Ok(Peers { secrets: self.secrets, origin: self.origin, channels: Arc::new(channels) })
    }
}

impl Peers {
    /// Begins with no peers, and with TLS required.
    pub fn builder(secrets: Secrets) -> PeersBuilder {
        PeersBuilder {
            secrets,
            urls: BTreeMap::new(),
            authority: None,
            allow_plaintext: false,
            origin: None,
            hook: Box::new(|_, endpoint| endpoint),
        }
    }

    fn channels(&self, route: &Route) -> Result<&Channels> {
        route.validate()?;
        let unknown =
            || ReplicationError::UnknownPeer { site: route.from.clone(), peer: route.to.clone() };
        self.channels.get(&route.to).ok_or_else(unknown)
    }

    fn signed<T>(&self, route: &Route, message: T) -> Result<Request<T>> {
        let mut request = Request::new(message);
        let origin = self.origin.as_ref().unwrap_or(&route.from);
        let unsendable = |_| ReplicationError::Invalid(format!("{origin:?} cannot name a site"));
        request.metadata_mut().insert(ORIGIN_HEADER, origin.parse().map_err(unsendable)?);
        if let Some(secret) = &self.secrets.current().keyrings.shared_with(&route.to).secret {
            let header = secret_header("", secret.expose_secret());
            let header = header.map_err(|why| ReplicationError::Invalid(why.to_string()))?;
            request.metadata_mut().insert(SECRET_HEADER, header);
        }
        Ok(request)
    }
}

#[async_trait]
impl PushTransport for Peers {
    async fn push(&self, push: Push) -> Result<Ack> {
        let (peer, route) = (self.channels(&push.route)?, push.route.clone());
        let mut stub = LatticeReplicationClient::new(peer.push.clone());
        peer.answer(stub.push(self.signed(&route, push.into())?).await)?.try_into()
    }
}

#[async_trait]
impl SnapshotTransport for Peers {
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata> {
        let (peer, route) = (self.channels(&request.route)?, request.route.clone());
        let reply = peer.snapshots().get_metadata(self.signed(&route, request.into())?).await;
        let lattice::Metadata { tree, source, export } = peer.answer(reply)?;
        Ok(SnapshotMetadata { tree, source, export: Export::decode(&export)? })
    }

    async fn stream(&self, request: StreamRequest) -> Result<Chunks> {
        let StreamRequest { snapshot, export, cursor, chunk_bytes } = request;
        let (peer, route) = (self.channels(&snapshot.route)?, snapshot.route.clone());
        let message = lattice::SnapshotRequest {
            route: Some(snapshot.route.into()),
            as_of: snapshot.as_of.0,
            ranges: each(snapshot.ranges),
            export: export.0,
            cursor,
            chunk_bytes: chunk_bytes.try_into().unwrap_or(u32::MAX),
        };
        let reply = peer.snapshots().request_snapshot(self.signed(&route, message)?).await;
        let (chunks, address) = (peer.answer(reply)?, peer.address.clone());
        Ok(chunks.map_ok(|it| it.data).map_err(move |it| to_replication(it, &address)).boxed())
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        let peer = self.channels(&route)?;
        let message =
            lattice::ReleaseRequest { route: Some(route.clone().into()), export: export.0 };
        peer.answer(peer.snapshots().release(self.signed(&route, message)?).await).map(drop)
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        let peer = self.channels(&route)?;
        let message =
            lattice::DigestsRequest { route: Some(route.clone().into()), ranges: each(ranges) };
        let reply = peer.snapshots().get_digests(self.signed(&route, message)?).await;
        wire::decode(&peer.answer(reply)?.digests)
    }
}
