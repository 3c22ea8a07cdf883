//! One tree on a server.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use grainery_tree::{Entry, KeyRange, Value};
use prost::Message;
use tonic::Code;

use super::{ClientError, Connection, Result};
use crate::grpc::{
    convert::{millis, owned, pieces},
    http2::MAX_CALL_BYTES,
    proto::{self, Mutation, answer::Response, call::Request, get_response::Found},
};

/// A larger write has an RPC of its own, so that it does not hold up the calls behind it.
const LARGE_BYTES: usize = MAX_CALL_BYTES / 2;

/// A tree at the other end of a [`Connection`]. A write is durable there when it returns, and is
/// never sent twice.
#[derive(Clone, Debug)]
pub struct RemoteTree {
    connection: Connection,
    name: String,
    ttl_ms: Option<u64>,
}

/// Reading and writing.
impl RemoteTree {
    pub(super) fn new(connection: Connection, name: String) -> Self {
        Self { connection, name, ttl_ms: None }
    }

    /// A handle through which [`put`](Self::put), [`increment`](Self::increment) and
    /// [`add`](Self::add) write what expires after `ttl`.
    pub fn with_ttl(&self, ttl: Duration) -> Self {
        Self { ttl_ms: Some(millis(ttl)), ..self.clone() }
    }

    /// The tree's mode, and whether it is replicated.
    pub async fn describe(&self) -> Result<proto::Description> {
        let request = proto::DescribeRequest { tree: self.name() };
        Ok(self.connection.trees.clone().describe(request).await?.into_inner())
    }

    /// A value or a counter. Read a set with [`scan`](Self::scan) and [`KeyRange::single`].
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Value>> {
        let request = proto::GetRequest { tree: self.name(), key: owned(key) };
        let Response::Get(response) = self.call(Request::Get(request)).await? else {
            return Err(ClientError::unreadable());
        };
        Ok(response.found.map(|found| match found {
            Found::Value(value) => Value::Bytes(value),
            Found::Counter(counter) => Value::Counter(counter),
        }))
    }

    /// Sets a key's value.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        let (key, value, ttl_ms) = (owned(key), owned(value), self.ttl_ms);
        let request = proto::PutRequest { tree: self.name(), key, value, ttl_ms };
        if request.value.len() > LARGE_BYTES {
            return Ok(Box::pin(self.connection.trees.clone().put(request)).await.map(drop)?);
        }
        self.call(Request::Put(request)).await.map(drop)
    }

    /// Deletes a value, a counter or a whole set.
    pub async fn delete(&self, key: impl AsRef<[u8]>) -> Result<()> {
        let request = proto::DeleteRequest { tree: self.name(), key: owned(key) };
        self.call(Request::Delete(request)).await.map(drop)
    }

    /// Adds to a counter, and gives its new value at that site.
    pub async fn increment(&self, key: impl AsRef<[u8]>, by: i64) -> Result<i64> {
        let (key, ttl_ms) = (owned(key), self.ttl_ms);
        let request = proto::IncrementRequest { tree: self.name(), key, by, ttl_ms };
        match self.call(Request::Increment(request)).await? {
            Response::Increment(response) => Ok(response.counter),
            _ => Err(ClientError::unreadable()),
        }
    }

    /// Adds a member to a set.
    pub async fn add(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Result<()> {
        let (key, member, ttl_ms) = (owned(key), owned(member), self.ttl_ms);
        let request = proto::AddRequest { tree: self.name(), key, member, ttl_ms };
        self.call(Request::Add(request)).await.map(drop)
    }

    /// Removes a member from a set.
    pub async fn remove(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Result<()> {
        self.call(Request::Remove(self.member(key, member))).await.map(drop)
    }

    /// Whether a set has a member.
    pub async fn contains(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> Result<bool> {
        match self.call(Request::Contains(self.member(key, member))).await? {
            Response::Contains(response) => Ok(response.contained),
            _ => Err(ClientError::unreadable()),
        }
    }

    /// Applies changes in order, after checking them all. A failure may leave some applied.
    pub async fn write(&self, mutations: impl IntoIterator<Item = Mutation>) -> Result<()> {
        self.apply(mutations.into_iter().collect(), false).await
    }

    /// Applies changes so that every site shows all of them or none.
    pub async fn atomic(&self, mutations: impl IntoIterator<Item = Mutation>) -> Result<()> {
        self.apply(mutations.into_iter().collect(), true).await
    }

    /// Deletes the keys in a range, one by one, and gives their number.
    pub async fn delete_range(&self, range: impl Into<KeyRange>) -> Result<u64> {
        let range = Some(range.into().into());
        let request = proto::DeleteRangeRequest { tree: self.name(), range };
        Ok(self.connection.trees.clone().delete_range(request).await?.into_inner().deleted)
    }

    /// One snapshot of a range, in byte order of key. A set gives an entry for each member.
    pub async fn scan(
        &self,
        range: impl Into<KeyRange>,
    ) -> Result<BoxStream<'static, Result<Entry>>> {
        self.entries(self.scan_request(range.into(), None)).await
    }

    /// The first entries of a [`scan`](Self::scan). The server reads no further.
    pub async fn first(&self, range: impl Into<KeyRange>, limit: u64) -> Result<Vec<Entry>> {
        let request = self.scan_request(range.into(), Some(limit));
        match self.call(Request::Scan(request.clone())).await {
            Ok(Response::Entries(batch)) => batch.entries.into_iter().map(read).collect(),
            // They may be too large for one answer.
            Err(ClientError::Failed { code: Code::InvalidArgument, .. }) => {
                Box::pin(self.entries(request)).await?.try_collect().await
            }
            other => other.and(Err(ClientError::unreadable())),
        }
    }

    fn scan_request(&self, range: KeyRange, limit: Option<u64>) -> proto::ScanRequest {
        proto::ScanRequest {
            tree: self.name(),
            range: Some(range.into()),
            limit,
            ..Default::default()
        }
    }

    async fn entries(
        &self,
        request: proto::ScanRequest,
    ) -> Result<BoxStream<'static, Result<Entry>>> {
        let batches = self.connection.trees.clone().scan(request).await?.into_inner();
        let entries = batches.map_ok(|batch| stream::iter(batch.entries).map(read));
        Ok(entries.err_into::<ClientError>().try_flatten().boxed())
    }

    async fn apply(&self, mutations: Vec<Mutation>, atomic: bool) -> Result<()> {
        let request = proto::WriteRequest { tree: self.name(), mutations, atomic };
        if request.encoded_len() > LARGE_BYTES {
            return Ok(Box::pin(self.connection.trees.clone().write(request)).await.map(drop)?);
        }
        self.call(Request::Write(request)).await.map(drop)
    }

    async fn call(&self, request: Request) -> Result<Response> {
        // Past the server's message limit, it would end the stream that other calls are on.
        if request.encoded_len() > MAX_CALL_BYTES {
            let message = "the tree's name, the key or the member is too long".into();
            return Err(ClientError::Failed { code: Code::InvalidArgument, message });
        }
        self.connection.exchange.call(request).await
    }

    fn member(&self, key: impl AsRef<[u8]>, member: impl AsRef<[u8]>) -> proto::MemberRequest {
        proto::MemberRequest { tree: self.name(), key: owned(key), member: owned(member) }
    }

    fn name(&self) -> String {
        self.name.clone()
    }
}

/// Operating.
impl RemoteTree {
    /// Seeds the tree again from another site. `force` skips the limit on how often that is done,
    /// and `wait` returns only once it is done.
    pub async fn reseed(
        &self,
        source: &str,
        force: bool,
        wait: bool,
    ) -> Result<proto::ReseedResponse> {
        let request =
            proto::ReseedRequest { tree: self.name(), source: source.into(), force, wait };
        Ok(self.connection.admin.clone().reseed(request).await?.into_inner())
    }

    /// Compares the tree with another site's.
    pub async fn verify(&self, peer: &str) -> Result<proto::Verification> {
        let request = proto::VerifyRequest { tree: self.name(), peer: peer.into() };
        Ok(self.connection.admin.clone().verify(request).await?.into_inner())
    }

    /// Replaces the rows in some ranges with another site's.
    pub async fn repair(&self, peer: &str, ranges: Vec<proto::Range>) -> Result<()> {
        let request = proto::RepairRequest { tree: self.name(), peer: peer.into(), ranges };
        Ok(self.connection.admin.clone().repair(request).await.map(drop)?)
    }

    /// The bytes of a backup file, taken while writes go on.
    pub async fn backup(&self) -> Result<BoxStream<'static, Result<Bytes>>> {
        let request = proto::BackupRequest { tree: self.name() };
        let parts = self.connection.admin.clone().backup(request).await?.into_inner();
        Ok(parts.map_ok(|part| part.data).err_into().boxed())
    }

    /// Replaces the tree's contents with a backup file's. A file that is cut short or damaged
    /// changes nothing.
    pub async fn restore(&self, file: impl Stream<Item = Bytes> + Send + 'static) -> Result<()> {
        let first = proto::RestorePart { tree: self.name(), data: Bytes::new() };
        let rest =
            file.flat_map(pieces).map(|data| proto::RestorePart { tree: String::new(), data });
        let parts = Upload(stream::iter([first]).chain(rest).boxed());
        Ok(self.connection.admin.clone().restore(parts).await.map(drop)?)
    }
}

fn read(entry: proto::Entry) -> Result<Entry> {
    entry.into_entry().ok_or_else(ClientError::unreadable)
}

/// Hides the stream's lifetime, with which the compiler cannot prove a restore to be `Send`.
struct Upload(BoxStream<'static, proto::RestorePart>);

impl Stream for Upload {
    type Item = proto::RestorePart;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}
