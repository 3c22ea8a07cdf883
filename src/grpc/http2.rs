//! How connections are tuned and secured, at both ends.

use std::time::Duration;

use http::Uri;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

use super::{SetupError, status::root_cause};

/// The largest call on an `Exchange` stream, and how many run at once. Their product bounds the
/// stream's memory.
pub(super) const MAX_CALL_BYTES: usize = 64 << 10;
pub(super) const MAX_CONCURRENT_CALLS: usize = 1024;

const STREAM_WINDOW: u32 = 8 << 20;
const SERVER_WINDOW: u32 = 64 << 20;
/// Large, so that streams which nobody is reading do not stall the others on their connection.
const CLIENT_WINDOW: u32 = 1 << 30;
const FRAME_BYTES: u32 = 256 << 10;
const MAX_STREAMS: u32 = 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// A tonic server with windows and frames that suit snapshots, which notices dead connections.
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(SERVER_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .tcp_nodelay(true)
}

pub(super) fn tls_server(identity: Identity) -> Result<Server, SetupError> {
    let tls = ServerTlsConfig::new().identity(identity).timeout(CONNECT_TIMEOUT);
    server().tls_config(tls).map_err(|error| {
        SetupError(format!("the certificate and key cannot be used: {}", root_cause(&error)))
    })
}

/// Trusts the certificates in `authority`, or without it those that the system trusts.
pub(super) fn endpoint(url: &str, authority: Option<&[u8]>) -> Result<Endpoint, SetupError> {
    let endpoint = Endpoint::from(parse(url)?)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CLIENT_WINDOW)
        .max_frame_size(FRAME_BYTES)
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .tcp_nodelay(true);
    if is_plaintext(endpoint.uri()) {
        return Ok(endpoint);
    }
    let tls = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
    let tls = match authority {
        Some(pem) if CertificateDer::from_pem_slice(pem).is_err() => {
            return Err(SetupError("the certificate authority is not a PEM certificate".into()));
        }
        Some(pem) => tls.ca_certificate(Certificate::from_pem(pem)),
        None => tls.with_native_roots(),
    };
    let unusable = |error| SetupError(format!("TLS cannot be set up: {}", root_cause(&error)));
    endpoint.tls_config(tls).map_err(unusable)
}

pub(super) fn is_plaintext(address: &Uri) -> bool {
    address.scheme_str() == Some("http")
}

fn parse(url: &str) -> Result<Uri, SetupError> {
    if url.contains('@') {
        return Err(SetupError("an address cannot hold a user name or password".into()));
    }
    let is_bare = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.path_and_query().is_none_or(|rest| rest == "/")
            // A port that is not a number would otherwise mean the default one.
            && (uri.port().is_some() || uri.authority().map(|it| it.as_str()) == uri.host())
    };
    url.trim().parse().ok().filter(is_bare).ok_or_else(|| {
        SetupError(format!("{url:?} is not an address; write it like https://127.0.0.1:7401"))
    })
}
