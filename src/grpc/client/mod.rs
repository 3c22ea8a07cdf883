//! The Rust client.

mod exchange;
mod tree;

use std::error::Error;

use secrecy::{ExposeSecret, SecretString};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::Channel,
};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use self::exchange::Exchange;
pub use self::tree::RemoteTree;
use super::{
    MAX_MESSAGE_BYTES, SetupError, http2,
    proto::{self, admin_client::AdminClient, trees_client::TreesClient},
    secrets::{TOKEN_HEADER, secret_header},
    status::{never_connected, root_cause, why_unreachable},
};

type Result<T, E = ClientError> = std::result::Result<T, E>;
type Signed = InterceptedService<Channel, Bearer>;

/// A failed call, and whether it may have had an effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The address, certificate or token cannot be used.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// No connection could be made. The call did not run.
    #[error("cannot reach the server: {0}")]
    Unreachable(String),
    /// The connection broke, or the server lost track of the call. It may have run.
    #[error("the call was cut short and may have run: {0}")]
    Interrupted(String),
    /// The server answered with an error. `docs/grpc.md` lists the codes.
    #[error("{message}")]
    Failed {
        /// The gRPC status code.
        code: Code,
        /// The cause.
        message: String,
    },
}

impl ClientError {
    fn unreadable() -> Self {
        Self::Interrupted("the answer is of a kind that this client does not know".into())
    }
}

impl From<Status> for ClientError {
    fn from(status: Status) -> Self {
        match (status.source(), status.code()) {
            (Some(cause), _) if never_connected(cause) => Self::Unreachable(root_cause(cause)),
            (Some(cause), _) => Self::Interrupted(root_cause(cause)),
            (None, Code::Unknown | Code::Cancelled) => Self::Interrupted(status.message().into()),
            (None, code) => Self::Failed { code, message: status.message().into() },
        }
    }
}

/// A connection to one site, which is made again if it breaks. Clones share it, and their
/// concurrent calls travel together, so a program needs only one.
#[derive(Clone, Debug)]
pub struct Connection {
    trees: TreesClient<Signed>,
    admin: AdminClient<Signed>,
    exchange: Exchange,
}

impl Connection {
    /// Connects to a URL such as `https://a.example:7401`. An `http://` one chooses plaintext.
    ///
    /// `authority` holds the PEM certificates to trust. Without it, the system's are trusted.
    pub async fn open(
        url: &str,
        token: impl Into<SecretString>,
        authority: Option<&[u8]>,
    ) -> Result<Self> {
        let bearer = Bearer(secret_header("Bearer ", token.into().expose_secret())?);
        let endpoint = http2::endpoint(url, authority)?;
        let signed = InterceptedService::new(endpoint.connect_lazy(), bearer);
        // Any answer shows that it speaks gRPC, which an open port does not.
        let probe = HealthClient::new(signed.clone()).check(HealthCheckRequest::default()).await;
        if let Some(cause) = probe.as_ref().err().and_then(Error::source) {
            return Err(ClientError::Unreachable(why_unreachable(cause, endpoint.uri())));
        }
        let trees = TreesClient::new(signed.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let admin = AdminClient::new(signed).max_decoding_message_size(MAX_MESSAGE_BYTES);
        Ok(Self { exchange: Exchange::start(trees.clone()), trees, admin })
    }

    /// Refers to a tree, which exists once it is written.
    pub fn tree(&self, name: impl Into<String>) -> RemoteTree {
        RemoteTree::new(self.clone(), name.into())
    }

    /// The state of one tree, or of all.
    pub async fn status(&self, tree: Option<&str>) -> Result<proto::SiteStatus> {
        let request = proto::StatusRequest { tree: tree.unwrap_or_default().into() };
        Ok(self.admin.clone().status(request).await?.into_inner())
    }
}

#[derive(Clone)]
struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(TOKEN_HEADER, self.0.clone());
        Ok(request)
    }
}
