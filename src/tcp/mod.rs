//! Calls between processes, over authenticated connections.
//!
//! Two nodes share one connection for all their calls. `docs/cluster.md` describes the wire format.

mod connection;
mod handshake;
mod node;
mod outbox;
mod tls;

use std::{io, net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use grainery_runtime::transport::{Endpoint, Inbox, NodeId, Transport};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpListener;

pub use self::tls::Tls;
use self::{handshake::Credentials, node::Node};

const MIN_SECRET_BYTES: usize = 16;

/// Starts the address of a node that listens on nothing.
const CLIENT_PREFIX: &str = "client/";

/// How connections are protected.
#[derive(Clone, Debug)]
pub enum Security {
    /// Encrypted, with each silo's certificate verified.
    Tls(Tls),
    /// Anyone on the path can read and alter calls. The secret itself is still never sent.
    Plaintext,
}

/// The network transport.
///
/// ```no_run
/// # use std::{fs::read, sync::Arc};
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use grainery::tcp::{Security, Tcp, Tls};
///
/// let tls = Tls::trusting(&read("ca.pem")?)?.identity(&read("silo.pem")?, &read("silo.key")?)?;
/// let transport = Tcp::new(std::env::var("CLUSTER_SECRET")?, Security::Tls(tls))
///     .listen("10.0.0.7:7501".parse()?);
/// let builder = grainery::Silo::builder().transport(Arc::new(transport));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Tcp {
    secrets: Vec<SecretString>,
    security: Security,
    listen: Option<SocketAddr>,
    advertise: Option<String>,
}

impl Tcp {
    /// A transport for a client, until [`listen`](Self::listen) makes it a silo's. Nodes prove to
    /// each other that they know `secret`, which takes at least 16 bytes.
    pub fn new(secret: impl Into<SecretString>, security: Security) -> Self {
        Self { secrets: vec![secret.into()], security, listen: None, advertise: None }
    }

    /// Also admits nodes that connect with this secret, so that it can be changed silo by silo.
    pub fn also_accept(mut self, secret: impl Into<SecretString>) -> Self {
        self.secrets.push(secret.into());
        self
    }

    /// Accepts connections here. Port 0 picks a free one.
    pub fn listen(mut self, address: SocketAddr) -> Self {
        self.listen = Some(address);
        self
    }

    /// The `host:port` at which other nodes reach this silo, if not the address it listens on.
    pub fn advertise(mut self, address: impl Into<String>) -> Self {
        self.advertise = Some(address.into());
        self
    }

    async fn listen_on(&self, address: SocketAddr) -> io::Result<(TcpListener, String)> {
        if self.advertise.is_none() && address.ip().is_unspecified() {
            return Err(misconfigured(format!(
                "other silos cannot dial {address}; listen on one address, or advertise one"
            )));
        }
        let listener = TcpListener::bind(address).await.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        })?;
        let advertised = self.advertise.clone().unwrap_or(listener.local_addr()?.to_string());
        let name = tls::server_name(&advertised)?;
        if let Security::Tls(tls) = &self.security {
            tls.check_identity(&name)?;
        }
        Ok((listener, advertised))
    }
}

#[async_trait]
impl Transport for Tcp {
    async fn bind(&self, generation: u64, inbox: Arc<dyn Inbox>) -> io::Result<Arc<dyn Endpoint>> {
        if self.secrets.iter().any(|secret| secret.expose_secret().len() < MIN_SECRET_BYTES) {
            let rule = format!("a cluster's secret takes at least {MIN_SECRET_BYTES} bytes");
            return Err(misconfigured(rule));
        }
        let (listener, address) = match self.listen {
            Some(address) => self.listen_on(address).await.map(|(it, at)| (Some(it), at))?,
            None => (None, format!("{CLIENT_PREFIX}{generation:016x}")),
        };
        let id = NodeId { address: address.into(), generation };
        Ok(Node::start(Credentials::new(id, &self.secrets, &self.security), listener, inbox))
    }
}

fn misconfigured(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.into())
}
