//! Certificates and keys.

use std::{fmt, io, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    client::verify_server_name,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    version::TLS13,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::misconfigured;
use crate::crypto;

/// Whom a node trusts, and for a silo, who it is. Only TLS 1.3 is spoken.
#[derive(Clone)]
pub struct Tls {
    client: Arc<ClientConfig>,
    identity: Option<(Arc<ServerConfig>, CertificateDer<'static>)>,
}

impl Tls {
    /// Trusts silos whose certificates were issued by one of these PEM certificates.
    pub fn trusting(authorities: &[u8]) -> io::Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in certificates(authorities, "the authority's certificate")? {
            roots.add(certificate).map_err(unusable("the authority's certificate"))?;
        }
        let client = ClientConfig::builder_with_provider(crypto::provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { client: client.into(), identity: None })
    }

    /// Adds a silo's PEM certificate chain and private key. The certificate must name the host of
    /// the silo's advertised address.
    pub fn identity(mut self, chain: &[u8], key: &[u8]) -> io::Result<Self> {
        let chain = certificates(chain, "the silo's certificate")?;
        let certificate = chain[0].clone();
        // The parser's own message could quote the key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| misconfigured("the silo's key is not an unencrypted PEM private key"))?;
        let server = ServerConfig::builder_with_provider(crypto::provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(io::Error::other)?
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .map_err(unusable("the silo's certificate and key"))?;
        self.identity = Some((server.into(), certificate));
        Ok(self)
    }

    /// Catches at start-up what would otherwise fail on every other node.
    pub(super) fn check_identity(&self, name: &ServerName<'_>) -> io::Result<()> {
        let (_, certificate) = self.identity.as_ref().ok_or_else(no_identity)?;
        ParsedCertificate::try_from(certificate)
            .and_then(|certificate| verify_server_name(&certificate, name))
            .map_err(unusable("the silo's certificate"))
    }

    pub(super) fn connector(&self) -> TlsConnector {
        self.client.clone().into()
    }

    pub(super) fn acceptor(&self) -> io::Result<TlsAcceptor> {
        self.identity.as_ref().map(|(server, _)| server.clone().into()).ok_or_else(no_identity)
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").finish_non_exhaustive()
    }
}

/// The host in `host:port`.
pub(super) fn server_name(address: &str) -> io::Result<ServerName<'static>> {
    address
        .rsplit_once(':')
        .filter(|(_, port)| port.parse::<u16>().is_ok_and(|port| port != 0))
        .and_then(|(host, _)| host.trim_matches(['[', ']']).to_owned().try_into().ok())
        .ok_or_else(|| misconfigured(format!("{address:?} is not a host and port")))
}

fn certificates(pem: &[u8], what: &str) -> io::Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|certificates| !certificates.is_empty())
        .ok_or_else(|| misconfigured(format!("{what} is not in PEM format")))
}

fn unusable(what: &str) -> impl Fn(rustls::Error) -> io::Error {
    move |error| misconfigured(format!("{what} cannot be used: {error}"))
}

fn no_identity() -> io::Error {
    misconfigured("a silo that listens over TLS needs a certificate and key")
}
