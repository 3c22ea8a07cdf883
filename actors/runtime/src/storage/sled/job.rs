//! A batch on its way to the disk.

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::{
    Result,
    head::{Body, Head},
};
use crate::storage::Batch;

pub(super) struct Job {
    /// Only its checks are left in it.
    pub batch: Batch,
    pub writes: Vec<(Bytes, Option<Head>)>,
    pub reply: oneshot::Sender<Result<()>>,
    pub room: OwnedSemaphorePermit,
}

impl Job {
    pub fn new(
        mut batch: Batch,
        reply: oneshot::Sender<Result<()>>,
        room: OwnedSemaphorePermit,
    ) -> Self {
        let head = |value| Head { etag: batch.etag, body: Body::Inline(value) };
        let writes = std::mem::take(&mut batch.writes).into_iter();
        let writes = writes.map(|(key, value)| (key, value.map(head))).collect();
        Self { batch, writes, reply, room }
    }

    pub fn heads(&self) -> impl Iterator<Item = &Head> {
        self.writes.iter().filter_map(|(_, head)| head.as_ref())
    }

    /// The bytes that it has yet to write.
    pub fn size(&self) -> usize {
        let keys = self.writes.iter().map(|(key, _)| key.len());
        keys.chain(self.heads().map(Head::size)).sum()
    }
}
