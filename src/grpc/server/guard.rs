//! Authentication. It wraps whole services, so no RPC of any shape can miss it.

use std::sync::Arc;

use grainery_replication::ReplicationError;
use grainery_runtime::Metrics;
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Status,
    metadata::MetadataMap,
    service::Interceptor,
    transport::server::{TcpConnectInfo, TlsConnectInfo},
};

use crate::grpc::{
    Secrets,
    secrets::{ORIGIN_HEADER, SECRET_HEADER, TOKEN_HEADER},
    status,
};

/// How a site checks the peers that call it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PeerAuthentication {
    /// A call names its origin, presents a secret that is shared with that origin, and speaks for
    /// no other site.
    #[default]
    BoundToOrigin,
    /// Any replication secret admits any site.
    AnySecret,
    /// Nothing is checked. For servers that authenticate callers in a layer of their own.
    Off,
}

/// The site that a call was proved to come from.
#[derive(Clone)]
pub(super) struct Origin(pub String);

/// Cancelled once the tokens that a call was checked against are replaced.
#[derive(Clone, Default)]
pub(super) struct Rotation(pub CancellationToken);

#[derive(Clone)]
pub(super) struct Guard {
    site: Arc<str>,
    secrets: Secrets,
    pub peers: PeerAuthentication,
    pub allow_plaintext: bool,
    requests: Family<[(&'static str, &'static str); 2], Counter>,
}

impl Guard {
    pub fn new(site: &str, secrets: Secrets, metrics: &Metrics) -> Self {
        let requests = Family::default();
        metrics.register("grainery_grpc_requests", "RPCs received", requests.clone());
        Self {
            site: site.into(),
            secrets,
            peers: PeerAuthentication::default(),
            allow_plaintext: false,
            requests,
        }
    }

    pub fn of_clients(&self) -> OfClients {
        OfClients(self.clone())
    }

    pub fn of_peers(&self) -> OfPeers {
        OfPeers(self.clone())
    }

    fn check_client(&self, headers: &MetadataMap) -> Result<Rotation, Status> {
        let header = text(headers, TOKEN_HEADER).and_then(|header| header.split_once(' '));
        let Some((_, token)) = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Err(Status::unauthenticated("send the header `authorization: Bearer TOKEN`"));
        };
        let current = self.secrets.current();
        match current.keyrings.clients.accepts(token.trim_start().as_bytes()) {
            true => Ok(Rotation(current.replaced.clone())),
            false => Err(Status::unauthenticated("the token is not one that this site accepts")),
        }
    }

    fn check_peer(&self, headers: &MetadataMap) -> Result<Option<Origin>, Status> {
        let required = |name| {
            let missing = || Status::unauthenticated(format!("the header `{name}` is missing"));
            text(headers, name).ok_or_else(missing)
        };
        if self.peers == PeerAuthentication::Off {
            return Ok(None);
        }
        let (site, secret) = (&*self.site, required(SECRET_HEADER)?.as_bytes());
        let keyrings = &self.secrets.current().keyrings;
        let is_known = keyrings.of_sites().fold(false, |any, ring| any | ring.accepts(secret));
        if self.peers == PeerAuthentication::AnySecret && is_known {
            return Ok(None);
        }
        let origin = required(ORIGIN_HEADER)?;
        if origin == site && is_known {
            Err(status::of_replication(ReplicationError::DuplicateSite(site.into())))
        } else if keyrings.shared_with(origin).accepts(secret) {
            Ok(Some(Origin(origin.into())))
        } else {
            Err(Status::unauthenticated(format!(
                "site `{site}` does not accept it from `{origin:.200}`; give both the same secret"
            )))
        }
    }

    fn admit<T>(
        &self,
        caller: &'static str,
        request: &Request<()>,
        check: fn(&Self, &MetadataMap) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let is_encrypted = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>().is_some();
        let verdict = match is_encrypted || self.allow_plaintext {
            true => check(self, request.metadata()),
            false => Err(Status::failed_precondition(
                "this site requires TLS; give its server a certificate, or set allow_plaintext",
            )),
        };
        let outcome = if verdict.is_ok() { "admitted" } else { "refused" };
        let before = self.requests.get_or_create(&[("caller", caller), ("outcome", outcome)]).inc();
        // Ever more rarely, so that strangers cannot fill the log.
        if let Err(refusal) = &verdict
            && (before + 1).is_power_of_two()
        {
            let from = request.remote_addr().map(tracing::field::display);
            let (reason, so_far) = (refusal.message(), before + 1);
            tracing::warn!(caller, from, reason, so_far, "refused a call");
        }
        verdict
    }
}

fn text<'a>(headers: &'a MetadataMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[derive(Clone)]
pub(super) struct OfClients(Guard);

impl Interceptor for OfClients {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let rotation = self.0.admit("client", &request, Guard::check_client)?;
        request.extensions_mut().insert(rotation);
        Ok(request)
    }
}

#[derive(Clone)]
pub(super) struct OfPeers(Guard);

impl Interceptor for OfPeers {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(origin) = self.0.admit("peer", &request, Guard::check_peer)? {
            request.extensions_mut().insert(origin);
        }
        Ok(request)
    }
}
