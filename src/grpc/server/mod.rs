//! The services that a site offers, each behind its guard.

mod admin;
mod guard;
mod health;
mod quota;
mod replication;
mod trees;

use std::{collections::BTreeSet, future::pending, sync::Arc};

use futures::{FutureExt, future::BoxFuture};
use grainery_replication::{Handler, ReplicationError, Replicator};
use grainery_runtime::Client;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::{
    Response, Status,
    service::{Routes, interceptor::InterceptedService},
    transport::{self, Identity, server::TcpIncoming},
};
use tonic_health::pb::health_server::HealthServer;
use tonic_reflection::server::Builder as Reflection;

pub use self::guard::PeerAuthentication;
use self::{
    admin::AdminService, guard::Guard, health::HealthService, quota::Quota,
    replication::ReplicationService, trees::TreesService,
};
use super::{
    MAX_MESSAGE_BYTES, Secrets, SetupError, http2,
    proto::{
        self,
        admin_server::AdminServer,
        lattice::{
            lattice_remote_snapshot_server::LatticeRemoteSnapshotServer,
            lattice_replication_server::LatticeReplicationServer,
        },
        trees_server::TreesServer,
    },
};

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = futures::stream::BoxStream<'static, Result<T, Status>>;

const DEFAULT_MAX_EXPORTS: usize = 16;
const MAX_SCANS: usize = 256;

/// A site's gRPC services. Every RPC is authenticated before its request is read.
///
/// Either [`serve`](Self::serve) them, or add their [`routes`](Self::routes) to a tonic server
/// beside services of your own.
#[derive(Clone)]
pub struct Services {
    client: Client,
    replicator: Replicator,
    replicated: Arc<BTreeSet<String>>,
    guard: Guard,
    exports: Quota,
    stopping: CancellationToken,
}

impl Services {
    /// Serves through a node on which replication is installed, even if it has no peers.
    pub fn new(client: &Client, secrets: Secrets) -> Result<Self, ReplicationError> {
        let replicator = Replicator::new(client)?;
        let stopping = CancellationToken::new();
        let drains_as_the_node_ends = stopping.clone().drop_guard();
        client.spawn(pending().map(move |()| drop(drains_as_the_node_ends)));
        Ok(Self {
            client: client.clone(),
            replicated: Arc::new(replicator.trees().into_iter().collect()),
            guard: Guard::new(replicator.site(), secrets, client.metrics()),
            replicator,
            exports: Quota::new("exports", DEFAULT_MAX_EXPORTS),
            stopping,
        })
    }

    /// How many snapshots and backups are streamed at once. Others wait briefly, and are then
    /// refused. Default: 16.
    pub fn max_exports(self, most: usize) -> Self {
        Self { exports: Quota::new("exports", most), ..self }
    }

    /// How peers are checked, for pushes and snapshots alike. Default: bound to their origin.
    pub fn peer_authentication(mut self, authentication: PeerAuthentication) -> Self {
        self.guard.peers = authentication;
        self
    }

    /// Whether calls are taken on connections without TLS, as they must be behind a proxy that
    /// ends it. Default: they are refused.
    pub fn allow_plaintext(mut self, allow_plaintext: bool) -> Self {
        self.guard.allow_plaintext = allow_plaintext;
        self
    }

    /// A server for all of the [`routes`](Self::routes), with TLS if it is given an identity. It
    /// runs until it is [drained](Self::drain) or the node ends, and the calls in flight are over.
    pub fn serve(
        &self,
        listener: TcpListener,
        identity: Option<Identity>,
    ) -> Result<BoxFuture<'static, Result<(), transport::Error>>, SetupError> {
        let mut server = match identity {
            Some(identity) => http2::tls_server(identity)?,
            None if self.guard.allow_plaintext => http2::server(),
            None => {
                let why = "TLS is required; give a certificate and key, or set allow_plaintext";
                return Err(SetupError(why.into()));
            }
        };
        let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
        let stopping = self.stopping.clone().cancelled_owned();
        Ok(server
            .add_routes(self.routes())
            .serve_with_incoming_shutdown(incoming, stopping)
            .boxed())
    }

    /// Everything: the services for clients and for peers, with health and reflection.
    pub fn routes(&self) -> Routes {
        let routes = self.add_peer_services(self.add_client_services(Routes::default()));
        let health = HealthServer::new(HealthService(self.stopping.clone()));
        self.add_reflection(routes.add_service(self.for_clients(health)))
    }

    /// Adds `Trees` and `Admin`, which take a client token.
    pub fn add_client_services(&self, routes: Routes) -> Routes {
        let trees = TreesService::new(self.clone(), Quota::new("scans", MAX_SCANS));
        let trees = TreesServer::new(trees).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let admin = AdminServer::new(AdminService(self.clone()));
        let admin = admin.max_decoding_message_size(MAX_MESSAGE_BYTES);
        routes.add_service(self.for_clients(trees)).add_service(self.for_clients(admin))
    }

    /// Adds `LatticeReplication` and `LatticeRemoteSnapshot`, which take a replication secret.
    pub fn add_peer_services(&self, routes: Routes) -> Routes {
        let service = ReplicationService::new(Handler::new(&self.client), self.exports.clone());
        let push = LatticeReplicationServer::new(service.clone());
        let push = push.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let snapshot = LatticeRemoteSnapshotServer::new(service);
        let snapshot = snapshot.max_decoding_message_size(MAX_MESSAGE_BYTES);
        routes
            .add_service(InterceptedService::new(push, self.guard.of_peers()))
            .add_service(InterceptedService::new(snapshot, self.guard.of_peers()))
    }

    /// Reports the site as not serving, and ends each client's long-lived stream once its calls
    /// are answered. A server of your own needs this as its graceful shutdown begins.
    pub fn drain(&self) {
        self.stopping.cancel();
    }

    fn for_clients<S>(&self, service: S) -> InterceptedService<S, guard::OfClients> {
        InterceptedService::new(service, self.guard.of_clients())
    }

    /// In both versions, since clients are split between them.
    fn add_reflection(&self, routes: Routes) -> Routes {
        const VALID: &str = "the descriptors were encoded at build time";
        let reflection = || {
            Reflection::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        routes
            .add_service(self.for_clients(reflection().build_v1().expect(VALID)))
            .add_service(self.for_clients(reflection().build_v1alpha().expect(VALID)))
    }
}
