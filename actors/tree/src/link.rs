//! How a handle reaches a tree's grains: through an alias, and through passing faults.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use grainery::{Client, Fault, storage::StorageError};
use grainery_model::{Millis, Mode, Row};
use tokio::time::{Instant, sleep};

use crate::{
    Result, TreeError, TreeOptions, Trees,
    leaf::Leaf,
    limits,
    pages::PageId,
    router::Router,
    shelf::Shelf,
    wal::{Located, Wal, WalRef},
};

/// Long enough for a dead silo to be found and replaced.
const PATIENCE: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const PARALLEL_READS: usize = 32;

/// Which failures are worth another attempt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Retry {
    /// Only a grain or storage that is out of reach.
    Faults,
    /// Also a snapshot that has expired, or a tree that is busy.
    Afresh,
    /// Also a saturated log.
    Stubbornly,
}

impl Retry {
    fn covers(self, error: &TreeError) -> bool {
        match error {
            // Somebody has to make room, and should hear of it now.
            TreeError::Unavailable(Fault::Storage(StorageError::Full)) => false,
            TreeError::Unavailable(_) | TreeError::Aliased => error.is_transient(),
            TreeError::SnapshotExpired | TreeError::Busy => self >= Self::Afresh,
            TreeError::Saturated => self >= Self::Stubbornly,
            _ => false,
        }
    }

    /// Repeats the attempt, ever more slowly, for a bounded time.
    pub async fn run<T, F>(self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (mut pause, mut deadline) = (FIRST_PAUSE, None);
        loop {
            match attempt().await {
                Err(error) if self.covers(&error) => {
                    let now = Instant::now();
                    if now >= *deadline.get_or_insert(now + PATIENCE) {
                        return Err(error);
                    }
                }
                result => return result,
            }
            Box::pin(sleep(pause)).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}

/// A tree by its own name.
pub(crate) struct Link {
    pub client: Client,
    pub options: TreeOptions,
    pub shelf: Shelf,
    pub wal: WalRef,
}

impl Link {
    pub fn open(client: &Client, name: &str) -> Result<Arc<Self>> {
        limits::check_name(name)?;
        let options = Trees::of(client)?.options(name);
        options.validate()?;
        let shelf = Shelf { tree: name.into(), store: client.store() };
        Ok(Arc::new(Self {
            client: client.clone(),
            options,
            shelf,
            wal: client.grain::<Wal>(name),
        }))
    }

    pub fn mode(&self) -> Mode {
        self.options.mode
    }

    pub fn now(&self) -> Millis {
        self.client.now().into()
    }

    pub fn require(&self, expected: Mode) -> Result<()> {
        let found = self.mode();
        if found == expected { Ok(()) } else { Err(TreeError::WrongMode { expected, found }) }
    }

    /// Runs an operation on this tree, or on the one that its name stands for.
    pub async fn run<T, E, F>(
        self: &Arc<Self>,
        retry: Retry,
        attempt: impl Fn(Arc<Self>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, E>>,
        TreeError: From<E>,
    {
        let attempt = &attempt;
        let either = move || async move {
            match attempt(self.clone()).await.map_err(TreeError::from) {
                Err(TreeError::Aliased) => {}
                result => return result,
            }
            let target = Box::pin(self.alias()).await?.ok_or(TreeError::Aliased)?;
            Ok(attempt(Self::open(&self.client, &target)?).await?)
        };
        retry.run(either).await
    }

    /// The tree that the name stands for now, for work that must stay with one tree.
    pub async fn resolve(self: &Arc<Self>) -> Result<Arc<Self>> {
        self.run(
            Retry::Faults,
            |link| async move { link.wal.pressure().await.map(|_| link.clone()) },
        )
        .await
    }

    pub async fn alias(&self) -> Result<Option<String>> {
        Ok(self.client.grain::<Router>(()).resolve(self.shelf.tree.clone()).await?)
    }

    /// A stored key's row as it is now.
    pub async fn row(&self, key: Bytes) -> Result<Row> {
        let located = self.wal.locate(key.clone()).await?;
        self.row_at(key, located).await
    }

    /// The row that the log has pointed to.
    pub async fn row_at(&self, key: Bytes, located: Located) -> Result<Row> {
        let mut row = Row::default();
        let overlays = located.overlays.into_iter().map(|page| (page, None));
        for (page, leaf) in overlays.chain(located.page.map(|page| (page, located.leaf))) {
            let leaf = leaf.unwrap_or_else(|| self.client.grain::<Leaf>(page.0));
            match leaf.get(key.clone()).await {
                Ok(found) if found.is_empty() => continue,
                Ok(found) => row = found,
                Err(error) => return Err(Box::pin(self.explain(page, error.into())).await),
            }
            break;
        }
        located.patch.into_iter().for_each(|patch| patch.apply(self.mode(), &mut row));
        Ok(row)
    }

    /// The rows that the log has pointed to, in order.
    pub async fn rows_at(&self, keys: Vec<Bytes>, located: Vec<Located>) -> Result<Vec<Row>> {
        let rows = keys.into_iter().zip(located).map(|(key, located)| self.row_at(key, located));
        stream::iter(rows).buffered(PARALLEL_READS).boxed().try_collect().await
    }

    /// The keys' rows in the current checkpoint, and its number.
    pub async fn stored_rows(&self, keys: Vec<Bytes>) -> Result<(u64, Vec<Row>)> {
        let (checkpoint, located) = self.wal.locate_stored(keys.clone()).await?;
        Ok((checkpoint, self.rows_at(keys, located).await?))
    }

    /// Names a page that could not be read. One that is gone, but still listed, has been lost.
    pub async fn explain(&self, page: PageId, error: TreeError) -> TreeError {
        match error {
            TreeError::SnapshotExpired if self.wal.lists(page).await != Ok(true) => error,
            _ => self.shelf.expect_page(page, error),
        }
    }
}
