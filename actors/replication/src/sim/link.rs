//! Both transports, over the test cluster's faulty links.

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use grainery_runtime::Client;
use grainery_sim::{LinkError, Links};
use grainery_tree::{Digests, ExportId, KeyRange, model::Chunk};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Ack, Chunks, Handler, Push, PushTransport, ReplicationError, Result, Route, SnapshotMetadata,
    SnapshotRequest, SnapshotTransport, StreamRequest, wire,
};

#[derive(Serialize, Deserialize)]
enum Request {
    Push(Push),
    Metadata(SnapshotRequest),
    /// A link carries only requests and replies, so a stream is pulled a chunk at a time.
    NextChunk(StreamRequest),
    Release(Route, ExportId),
    Digests(Route, Vec<KeyRange>),
}

/// Reaches each site through the simulated cluster of the same name.
#[derive(Clone)]
pub struct Link(pub Links);

impl Link {
    /// Answers a link's requests. Give it to `ClusterBuilder::serve`.
    pub async fn serve(node: Client, _from: String, request: Bytes) -> Bytes {
        let site = Handler::new(&node);
        match wire::decode(&request) {
            Ok(Request::Push(push)) => wire::encode(&site.push(push).await),
            Ok(Request::Metadata(request)) => wire::encode(&site.metadata(request).await),
            Ok(Request::NextChunk(request)) => {
                wire::encode(&async { site.stream(request).await?.try_next().await }.await)
            }
            Ok(Request::Release(route, export)) => wire::encode(&site.release(route, export).await),
            Ok(Request::Digests(route, ranges)) => wire::encode(&site.digests(route, ranges).await),
            Err(error) => wire::encode(&Err::<(), _>(error)),
        }
    }

    async fn call<T: DeserializeOwned>(&self, route: Route, request: Request) -> Result<T> {
        route.validate()?;
        match self.0.request(&route.to, wire::encode(&request)).await {
            Ok(reply) => wire::decode(&reply)?,
            Err(LinkError::Timeout) => Err(ReplicationError::Timeout),
            Err(error) => Err(ReplicationError::Unavailable(error.to_string())),
        }
    }
}

#[async_trait]
impl PushTransport for Link {
    async fn push(&self, push: Push) -> Result<Ack> {
        self.call(push.route.clone(), Request::Push(push)).await
    }
}

#[async_trait]
impl SnapshotTransport for Link {
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata> {
        self.call(request.route.clone(), Request::Metadata(request)).await
    }

    async fn stream(&self, request: StreamRequest) -> Result<Chunks> {
        let pull = |(link, request): (Self, Option<StreamRequest>)| async move {
            let Some(request) = request else { return Ok(None) };
            let (route, next) =
                (request.snapshot.route.clone(), Request::NextChunk(request.clone()));
            let Some(chunk) = link.call::<Option<Bytes>>(route, next).await? else {
                return Ok(None);
            };
            let Chunk { next: cursor, trailer, .. } = Chunk::decode(&chunk)?;
            let rest = trailer.is_none().then_some(StreamRequest { cursor, ..request });
            Ok(Some((chunk, (link, rest))))
        };
        Ok(stream::try_unfold((self.clone(), Some(request)), pull).boxed())
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        self.call(route.clone(), Request::Release(route, export)).await
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        self.call(route.clone(), Request::Digests(route, ranges)).await
    }
}
