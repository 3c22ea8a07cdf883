//! The client API: reads and writes.

use std::{mem, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures::{Stream, StreamExt, TryStreamExt, stream, stream::BoxStream};
use grainery_tree::{Entry, KeyRange, Mode, Tree, TreeError, Write};
use prost::Message;
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

use super::{Items, Reply, Services, guard::Rotation, quota::Quota};
use crate::grpc::{
    http2::{MAX_CALL_BYTES, MAX_CONCURRENT_CALLS},
    proto::{self, Written, answer, call, get_response::Found, trees_server::Trees},
    status::of_tree,
};

/// Lets a load balancer, or a server that was not drained, be rid of a client.
const EXCHANGE_LIFETIME: Duration = Duration::from_secs(60);
const SCAN_BATCH_BYTES: usize = 128 << 10;

type Result<T, E = TreeError> = std::result::Result<T, E>;

pub(super) struct TreesService {
    site: Arc<Services>,
    scans: Quota,
}

impl TreesService {
    pub fn new(site: Services, scans: Quota) -> Self {
        Self { site: Arc::new(site), scans }
    }
}

/// The calls that come both as RPCs and on an exchange.
impl Services {
    pub(super) fn tree(&self, name: &str) -> Result<Tree> {
        Tree::open(&self.client, name)
    }

    pub(super) fn replicates(&self, tree: &str) -> bool {
        self.replicated.contains(tree)
    }

    async fn get(&self, request: proto::GetRequest) -> Result<proto::GetResponse> {
        let tree = self.tree(&request.tree)?;
        let found = match tree.mode() {
            Mode::PnCounter => tree.counter(request.key).await?.map(Found::Counter),
            _ => tree.get(request.key).await?.map(Found::Value),
        };
        Ok(proto::GetResponse { found })
    }

    async fn put(&self, request: proto::PutRequest) -> Result<Written> {
        let (tree, key, value) = (self.tree(&request.tree)?, request.key, request.value);
        match request.ttl_ms.map(Duration::from_millis) {
            Some(ttl) => tree.put_with_ttl(key, value, ttl).await?,
            None => tree.put(key, value).await?,
        }
        Ok(Written {})
    }

    async fn delete(&self, request: proto::DeleteRequest) -> Result<Written> {
        self.tree(&request.tree)?.delete(request.key).await?;
        Ok(Written {})
    }

    async fn increment(
        &self,
        request: proto::IncrementRequest,
    ) -> Result<proto::IncrementResponse> {
        let tree = self.tree(&request.tree)?;
        let counter = match request.ttl_ms.map(Duration::from_millis) {
            Some(ttl) => tree.increment_with_ttl(request.key, request.by, ttl).await?,
            None => tree.increment(request.key, request.by).await?,
        };
        Ok(proto::IncrementResponse { counter })
    }

    async fn add(&self, request: proto::AddRequest) -> Result<Written> {
        let (tree, key, member) = (self.tree(&request.tree)?, request.key, request.member);
        match request.ttl_ms.map(Duration::from_millis) {
            Some(ttl) => tree.add_with_ttl(key, member, ttl).await?,
            None => tree.add(key, member).await?,
        }
        Ok(Written {})
    }

    async fn remove(&self, request: proto::MemberRequest) -> Result<Written> {
        self.tree(&request.tree)?.remove(request.key, request.member).await?;
        Ok(Written {})
    }

    async fn contains(&self, request: proto::MemberRequest) -> Result<proto::ContainsResponse> {
        let contained = self.tree(&request.tree)?.contains(request.key, request.member).await?;
        Ok(proto::ContainsResponse { contained })
    }

    async fn write(&self, request: proto::WriteRequest) -> Result<Written> {
        let proto::WriteRequest { tree, mutations, atomic } = request;
        let tree = self.tree(&tree)?;
        let writes = mutations.into_iter().map(Write::try_from).collect::<Result<Vec<_>>>()?;
        let written = if atomic { tree.atomic(writes).await } else { tree.write(writes).await };
        written.map(|()| Written {})
    }

    fn scan(
        &self,
        request: proto::ScanRequest,
    ) -> Result<BoxStream<'static, Result<proto::Entries>>> {
        let proto::ScanRequest { tree, range, prefix, key, limit } = request;
        let conditions = [range.map(KeyRange::from), key.map(KeyRange::single)];
        let range =
            conditions.iter().flatten().fold(KeyRange::prefix(prefix), |a, b| a.intersect(b));
        let limit = limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        Ok(batches(self.tree(&tree)?.scan(range).take(limit)).boxed())
    }

    async fn short_scan(&self, request: proto::ScanRequest) -> Result<proto::Entries> {
        let mut batches = self.scan(request)?;
        let first = batches.next().await.transpose()?.unwrap_or_default();
        match batches.next().await.transpose()? {
            None => Ok(first),
            Some(_) => {
                Err(TreeError::Invalid("the entries do not fit one answer; use Scan".into()))
            }
        }
    }

    async fn run(&self, request: Option<call::Request>) -> Result<answer::Response> {
        use {answer::Response as Answer, call::Request as Call};

        let request = request.ok_or_else(|| TreeError::Invalid("the call is empty".into()))?;
        let (size, limit) = (request.encoded_len() as u64, MAX_CALL_BYTES as u64);
        if size > limit {
            return Err(TreeError::TooLarge { what: "call on an exchange".into(), size, limit });
        }
        // Boxed, or every call would be copied about at the size of the largest.
        Ok(match request {
            Call::Get(request) => Answer::Get(Box::pin(self.get(request)).await?),
            Call::Put(request) => Answer::Written(Box::pin(self.put(request)).await?),
            Call::Delete(request) => Answer::Written(Box::pin(self.delete(request)).await?),
            Call::Increment(request) => Answer::Increment(Box::pin(self.increment(request)).await?),
            Call::Add(request) => Answer::Written(Box::pin(self.add(request)).await?),
            Call::Remove(request) => Answer::Written(Box::pin(self.remove(request)).await?),
            Call::Contains(request) => Answer::Contains(Box::pin(self.contains(request)).await?),
            Call::Write(request) => Answer::Written(Box::pin(self.write(request)).await?),
            Call::Scan(request) => Answer::Entries(self.short_scan(request).await?),
        })
    }

    async fn answer(self: Arc<Self>, call: proto::Call) -> Result<proto::Answer, Status> {
        let response = self.run(call.request).await.unwrap_or_else(|error| {
            let status = of_tree(error);
            let (code, message) = (status.code().into(), status.message().into());
            answer::Response::Failure(proto::Failure { code, message })
        });
        Ok(proto::Answer { id: call.id, response: Some(response) })
    }
}

fn reply<T>(result: Result<T>) -> Reply<T> {
    result.map(Response::new).map_err(of_tree)
}

#[async_trait]
impl Trees for TreesService {
    type ScanStream = Items<proto::Entries>;
    type ExchangeStream = Items<proto::Answer>;

    async fn describe(
        &self,
        request: Request<proto::DescribeRequest>,
    ) -> Reply<proto::Description> {
        let name = request.into_inner().tree;
        let mode = self.site.tree(&name).map_err(of_tree)?.mode().to_string();
        Ok(Response::new(proto::Description { mode, replicated: self.site.replicates(&name) }))
    }

    async fn get(&self, request: Request<proto::GetRequest>) -> Reply<proto::GetResponse> {
        reply(self.site.get(request.into_inner()).await)
    }

    async fn put(&self, request: Request<proto::PutRequest>) -> Reply<Written> {
        reply(self.site.put(request.into_inner()).await)
    }

    async fn delete(&self, request: Request<proto::DeleteRequest>) -> Reply<Written> {
        reply(self.site.delete(request.into_inner()).await)
    }

    async fn increment(
        &self,
        request: Request<proto::IncrementRequest>,
    ) -> Reply<proto::IncrementResponse> {
        reply(self.site.increment(request.into_inner()).await)
    }

    async fn add(&self, request: Request<proto::AddRequest>) -> Reply<Written> {
        reply(self.site.add(request.into_inner()).await)
    }

    async fn remove(&self, request: Request<proto::MemberRequest>) -> Reply<Written> {
        reply(self.site.remove(request.into_inner()).await)
    }

    async fn contains(
        &self,
        request: Request<proto::MemberRequest>,
    ) -> Reply<proto::ContainsResponse> {
        reply(self.site.contains(request.into_inner()).await)
    }

    async fn write(&self, request: Request<proto::WriteRequest>) -> Reply<Written> {
        reply(self.site.write(request.into_inner()).await)
    }

    async fn delete_range(
        &self,
        request: Request<proto::DeleteRangeRequest>,
    ) -> Reply<proto::DeleteRangeResponse> {
        let proto::DeleteRangeRequest { tree, range } = request.into_inner();
        let range = range.ok_or_else(|| Status::invalid_argument("name the range to delete"))?;
        let deleted = self.site.tree(&tree).map_err(of_tree)?.delete_range(range).await;
        reply(deleted.map(|deleted| proto::DeleteRangeResponse { deleted }))
    }

    async fn scan(&self, request: Request<proto::ScanRequest>) -> Reply<Items<proto::Entries>> {
        let batches = self.site.scan(request.into_inner()).map_err(of_tree)?.map_err(of_tree);
        Ok(Response::new(self.scans.turn().await?.spend_on(batches)))
    }

    async fn exchange(
        &self,
        request: Request<Streaming<proto::Call>>,
    ) -> Reply<Items<proto::Answer>> {
        let site = self.site.clone();
        if site.stopping.is_cancelled() {
            return Err(Status::unavailable("the server is stopping"));
        }
        let Rotation(rotation) = request.extensions().get().cloned().unwrap_or_default();
        let stopping = site.stopping.clone();
        let end = timeout(EXCHANGE_LIFETIME, async move {
            stopping.run_until_cancelled(rotation.cancelled()).await
        });
        let calls = request.into_inner().take_until(end);
        let answers = calls.map_ok(move |call| site.clone().answer(call));
        // tonic packs the answers that are ready together into one frame.
        Ok(Response::new(answers.try_buffer_unordered(MAX_CONCURRENT_CALLS).boxed()))
    }
}

/// Packs entries into messages that fit the 4 MiB that most clients read, unless one alone is over.
fn batches(
    scan: impl Stream<Item = Result<Entry>> + Unpin,
) -> impl Stream<Item = Result<proto::Entries>> {
    stream::try_unfold((scan.fuse(), Vec::new()), |(mut scan, mut entries)| async move {
        let mut bytes: usize = entries.iter().map(proto::Entry::encoded_len).sum();
        while let Some(entry) = scan.try_next().await? {
            let entry = proto::Entry::from(entry);
            bytes += entry.encoded_len();
            if bytes > SCAN_BATCH_BYTES && !entries.is_empty() {
                let full = mem::replace(&mut entries, vec![entry]);
                return Ok(Some((proto::Entries { entries: full }, (scan, entries))));
            }
            entries.push(entry);
        }
        Ok((!entries.is_empty()).then(|| (proto::Entries { entries }, (scan, Vec::new()))))
    })
}
