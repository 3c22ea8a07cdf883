//! A provider as a node or an activation uses it: fenced, measured and observed.

use std::sync::Arc;

use bytes::Bytes;

use super::{Batch, ETag, Row, Storage, StorageError};
use crate::{
    DeactivationReason,
    activation::Life,
    node::Node,
    observe::{Event, Point},
};

/// The rows of one provider. Keys that start with `$` are the runtime's.
///
/// It stops working when its node or activation ends. If an activation's commit fails or is
/// dropped, that activation is discarded, because its memory may no longer match what is stored.
#[derive(Clone)]
pub struct Store {
    node: Arc<Node>,
    provider: usize,
    owner: Option<Life>,
}

impl Store {
    pub(crate) fn new(node: Arc<Node>, provider: usize, owner: Option<Life>) -> Self {
        Self { node, provider, owner }
    }

    pub(crate) fn of(life: &Life, provider: usize) -> Self {
        Self::new(life.slot.node().clone(), provider, Some(life.clone()))
    }

    fn storage(&self) -> Result<Arc<dyn Storage>, StorageError> {
        match &self.owner {
            Some(owner) if !owner.is_live() => Err(StorageError::Fenced),
            _ => self.node.provider(self.provider),
        }
    }

    /// See [`Storage::read`].
    pub async fn read(&self, key: &[u8]) -> Result<Option<Row>, StorageError> {
        let (storage, began) = (self.storage()?, self.node.uptime());
        let row = storage.read(key).await;
        self.node.metrics.read_took(self.node.uptime().since(began));
        row
    }

    /// See [`Storage::scan`].
    pub async fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Row)>, StorageError> {
        self.storage()?.scan(from, to, limit).await
    }

    /// An empty batch with a fresh tag.
    pub fn batch(&self) -> Batch {
        Batch::new(ETag(self.node.random()))
    }

    /// See [`Storage::commit`]. Returns the tag that the written rows now have.
    pub async fn commit(&self, batch: Batch) -> Result<ETag, StorageError> {
        let mut unless_committed = Discard(Some(self));
        let etag = self.try_commit(batch).await?;
        unless_committed.0 = None;
        Ok(etag)
    }

    /// Commits, and leaves the activation alone on failure.
    pub(crate) async fn try_commit(&self, batch: Batch) -> Result<ETag, StorageError> {
        let (node, etag) = (&self.node, batch.etag);
        let watched =
            self.owner.as_ref().filter(|_| node.observer.is_some()).map(|life| &life.slot);
        let mut keys = Vec::new();
        if let Some(slot) = watched {
            keys.extend(batch.writes.iter().map(|(key, _)| key.escape_ascii().to_string()));
            // An observer can then count on the commit following its checkpoint at once.
            node.serving().await;
            node.checkpoint(slot, Point::BeforeWrite).await;
        }
        let began = node.serving().await;
        let result = match self.storage() {
            Ok(storage) => storage.commit(batch).await,
            Err(fenced) => Err(fenced),
        };
        node.metrics.commit_took(node.uptime().since(began));
        if let Some(slot) = watched {
            node.observe(|| Event::Wrote { grain: slot.id(), keys, result: result.clone() });
            if result.is_ok() {
                node.checkpoint(slot, Point::AfterWrite).await;
            }
        }
        result.map(|()| etag)
    }

    pub(crate) fn discard_owner(&self) {
        if let Some(owner) = &self.owner {
            owner.close(DeactivationReason::Faulted);
        }
    }
}

struct Discard<'a>(Option<&'a Store>);

impl Drop for Discard<'_> {
    fn drop(&mut self) {
        if let Some(store) = self.0 {
            store.discard_owner();
        }
    }
}
