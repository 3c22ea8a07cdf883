//! Sites on the network: replication, the client API and administration over gRPC.
//!
//! - [`Peers`] is the transport with which a site calls the others.
//! - [`Services`] answers peers and clients, in a tonic server of its own or in an application's.
//! - [`Connection`] is the Rust client.
//! - [`Secrets`] holds what each of them presents and accepts.
//!
//! `docs/grpc.md` has a complete example, and describes the API for other languages.

mod client;
mod codec;
mod convert;
mod http2;
mod peers;
pub mod proto;
mod secrets;
mod server;
mod status;

pub use client::{ClientError, Connection, RemoteTree};
pub use codec::{MAX_MESSAGE_BYTES, MAX_MESSAGE_ITEMS};
pub use http2::server;
pub use peers::{Peers, PeersBuilder};
pub use secrecy::SecretString;
pub use secrets::{Keyring, Keyrings, Secrets};
pub use server::{PeerAuthentication, Services};
pub use tonic;

/// An address, certificate or secret that cannot be used. The text never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SetupError(String);
