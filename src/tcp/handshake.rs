//! How two nodes learn who the other is.
//!
//! Each sends a greeting with its identity and a fresh nonce. Then each proves that it knows the
//! secret, the dialler first, with an HMAC over both greetings and the TLS session. So a proof is
//! of no use on any other connection.

use std::io;

use bytes::{Buf, BufMut};
use grainery_runtime::transport::NodeId;
use ring::hmac;
use rustls::ConnectionCommon;
use secrecy::{ExposeSecret, SecretString};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

use super::{Security, tls::server_name};

const MAGIC: [u8; 8] = *b"grainery";
const VERSION: u16 = 1;
const NONCE_BYTES: usize = 16;
const MAX_GREETING_BYTES: usize = 512;
const DIALLER: u8 = 0;
const LISTENER: u8 = 1;
const PROCEED: u8 = 2;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(super) type Stream = Box<dyn Duplex>;
type Proof = [u8; 32];

pub(super) struct Credentials {
    pub id: NodeId,
    /// The first is this node's own.
    keys: Vec<hmac::Key>,
    security: Security,
}

impl Credentials {
    pub fn new(id: NodeId, secrets: &[SecretString], security: &Security) -> Self {
        let key = |secret: &SecretString| {
            hmac::Key::new(hmac::HMAC_SHA256, secret.expose_secret().as_bytes())
        };
        Self { id, keys: secrets.iter().map(key).collect(), security: security.clone() }
    }

    /// Connects to whichever node is at `wanted`'s address. The stream is of use only if it is that one.
    pub async fn dial(&self, wanted: &NodeId) -> io::Result<(NodeId, Stream)> {
        let address = &*wanted.address;
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (session, mut stream): (_, Stream) = match &self.security {
            Security::Plaintext => ([0; 32], Box::new(socket)),
            Security::Tls(tls) => {
                let stream = tls.connector().connect(server_name(address)?, socket).await?;
                (session_key(stream.get_ref().1)?, Box::new(stream))
            }
        };
        let (peer, ours, theirs) = self.greet(&mut stream).await?;
        let transcript = |role| [&[role], &session[..], &ours, &theirs].concat();

        send(&mut stream, hmac::sign(&self.keys[0], &transcript(DIALLER)).as_ref()).await?;
        let proof = receive_proof(&mut stream).await?;
        hmac::verify(&self.keys[0], &transcript(LISTENER), &proof).map_err(|_| wrong_secret())?;
        if peer == *wanted {
            send(&mut stream, &[PROCEED]).await?;
        }
        Ok((peer, stream))
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(NodeId, Stream)> {
        socket.set_nodelay(true)?;
        let (session, mut stream): (_, Stream) = match &self.security {
            Security::Plaintext => ([0; 32], Box::new(socket)),
            Security::Tls(tls) => {
                let stream = tls.acceptor()?.accept(socket).await?;
                (session_key(stream.get_ref().1)?, Box::new(stream))
            }
        };
        let (peer, ours, theirs) = self.greet(&mut stream).await?;
        let transcript = |role| [&[role], &session[..], &theirs, &ours].concat();

        let proof = receive_proof(&mut stream).await?;
        let proves = |key: &&hmac::Key| hmac::verify(key, &transcript(DIALLER), &proof).is_ok();
        let Some(key) = self.keys.iter().find(proves) else {
            // An empty proof lets the dialler name the cause, and tells it nothing else.
            send(&mut stream, &Proof::default()).await?;
            return Err(wrong_secret());
        };
        send(&mut stream, hmac::sign(key, &transcript(LISTENER)).as_ref()).await?;
        // A dialler that wanted an earlier generation hangs up here, and must be sent no frames.
        if stream.read_u8().await? != PROCEED {
            return Err(stranger());
        }
        Ok((peer, stream))
    }

    /// The other node, our greeting and its greeting.
    async fn greet(&self, stream: &mut Stream) -> io::Result<(NodeId, Vec<u8>, Vec<u8>)> {
        let mut body = nonce().to_vec();
        body.put_u64(self.id.generation);
        body.put_slice(self.id.address.as_bytes());
        let length = (body.len() as u16).to_be_bytes();
        let ours = [&MAGIC[..], &VERSION.to_be_bytes(), &length, &body].concat();
        send(stream, &ours).await?;

        let mut header = [0; MAGIC.len() + 4];
        stream.read_exact(&mut header[..1]).await?;
        if header[0] == MAGIC[0] {
            stream.read_exact(&mut header[1..]).await?;
        }
        let mut fields = header.strip_prefix(&MAGIC).ok_or_else(stranger)?;
        let (version, length) = (fields.get_u16(), usize::from(fields.get_u16()));
        if version != VERSION {
            return Err(io::Error::other(format!(
                "it speaks version {version} of the silo protocol, and this build speaks \
                 {VERSION}; upgrade the older one"
            )));
        }
        if !(NONCE_BYTES + 8..=MAX_GREETING_BYTES).contains(&length) {
            return Err(stranger());
        }
        let mut body = vec![0; length];
        stream.read_exact(&mut body).await?;
        let mut identity = &body[NONCE_BYTES..];
        let generation = identity.get_u64();
        let address = str::from_utf8(identity).map_err(|_| stranger())?.into();
        Ok((NodeId { address, generation }, ours, [&header[..], &body].concat()))
    }
}

fn session_key<Side>(session: &ConnectionCommon<Side>) -> io::Result<[u8; 32]> {
    let label = b"EXPORTER-Channel-Binding";
    session.export_keying_material([0; 32], label, None).map_err(io::Error::other)
}

#[expect(clippy::disallowed_methods, reason = "a nonce must not be predictable")]
fn nonce() -> [u8; NONCE_BYTES] {
    rand::random()
}

async fn send(stream: &mut Stream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

async fn receive_proof(stream: &mut Stream) -> io::Result<Proof> {
    let mut proof = Proof::default();
    stream.read_exact(&mut proof).await.map(|_| proof)
}

fn wrong_secret() -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, "the two nodes have different cluster secrets")
}

fn stranger() -> io::Error {
    io::Error::other("it is not a Grainery node, or only one of the two uses TLS")
}
