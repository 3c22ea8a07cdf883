//! The transaction-registry grain: it ends each transaction once, and remembers the outcome.

use std::time::Duration;

use bytes::Bytes;
use grainery::{Context, Grain, storage::Batch};
use grainery_model::{Millis, TxId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    Result, TreeOptions, Trees,
    shelf::{self, Kind, Shelf},
    wal::{Wal, WalRef},
};

const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
const PRUNE_ROWS: usize = 256;

/// What has become of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TxStatus {
    /// It has not been decided.
    InFlight,
    /// All of its writes are visible.
    Committed,
    /// None of its writes will ever be.
    Aborted,
    /// It ended, one way or the other, longer ago than outcomes are kept.
    Indeterminate,
}

/// How a transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    Commit { prepares: u64 },
    Abort,
}

impl From<Outcome> for TxStatus {
    fn from(outcome: Outcome) -> Self {
        if outcome == Outcome::Abort { Self::Aborted } else { Self::Committed }
    }
}

#[derive(Serialize, Deserialize)]
struct Decision {
    outcome: Outcome,
    made: Millis,
}

impl Shelf {
    fn decision_key(&self, tx: TxId) -> Bytes {
        self.key(Kind::Decision, &[tx.began.0, tx.nonce])
    }

    /// A batch that stores a transaction's outcome, and fails if it has one.
    pub(crate) fn decision(&self, tx: TxId, outcome: Outcome, made: Millis) -> Batch {
        let (mut batch, key) = (self.store.batch(), self.decision_key(tx));
        batch.check(key.clone(), None).put(key, shelf::note(&Decision { outcome, made }));
        batch
    }
}

/// Its key is the tree's name. A decision is stored in the same commit as the record that carries
/// it out. So there is never a commit that has been decided and is yet to appear, which could
/// overwrite what was written after its caller had died.
#[derive(Grain)]
#[grain(name = "tree.registry", key = String)]
pub(crate) struct Registry {
    ctx: Context<Self>,
    #[inject]
    trees: Trees,
    pruned: Mutex<Option<Instant>>,
}

#[grainery::methods]
impl Registry {
    /// Ends the transaction as wished, unless it has already been decided.
    #[reentrant]
    pub(crate) async fn decide(&self, tx: TxId, wish: Outcome) -> Result<TxStatus> {
        let book = self.book();
        self.prune_now_and_then(&book);
        if let Some(decision) = book.read(tx).await? {
            // A prepare that was delayed may have arrived since.
            book.wal.settle(tx, None).await?;
            return Ok(decision.outcome.into());
        }
        if let Some(outcome) = book.wal.settle(tx, Some(wish)).await? {
            return Ok(outcome.into());
        }
        match book.read(tx).await? {
            Some(decision) => Ok(decision.outcome.into()),
            None if book.has_lapsed(tx.began) => Ok(TxStatus::Indeterminate),
            None => {
                book.shelf.store.commit(book.shelf.decision(tx, Outcome::Abort, book.now)).await?;
                Ok(TxStatus::Aborted)
            }
        }
    }

    #[reentrant]
    pub(crate) async fn status(&self, tx: TxId) -> Result<TxStatus> {
        let book = self.book();
        match book.read(tx).await? {
            Some(decision) if book.has_lapsed(decision.made) => Ok(TxStatus::Indeterminate),
            // The row can be read a moment before the log shows the writes, and this waits for that.
            Some(decision) => self.decide(tx, decision.outcome).await,
            None if tx.began.after(book.options.transaction_timeout) <= book.now => {
                self.decide(tx, Outcome::Abort).await
            }
            None => Ok(TxStatus::InFlight),
        }
    }

    fn book(&self) -> Book {
        let tree = self.ctx.key();
        Book {
            shelf: Shelf { tree: tree.clone(), store: self.ctx.store() },
            wal: self.ctx.grain::<Wal>(tree),
            options: self.trees.options(tree),
            now: self.ctx.now().into(),
        }
    }

    fn prune_now_and_then(&self, book: &Book) {
        let mut pruned = self.pruned.lock();
        if pruned.is_none_or(|last| last.elapsed() >= PRUNE_INTERVAL) {
            *pruned = Some(Instant::now());
            let mut book = book.clone();
            // A failure here is no reason to discard the activation under other transactions.
            book.shelf.store = self.ctx.client().store();
            self.ctx.spawn(async move {
                if let Err(error) = book.prune().await {
                    tracing::debug!(tree = book.shelf.tree, %error, "outcomes were not pruned");
                }
            });
        }
    }
}

/// One tree's decisions, as of `now`.
#[derive(Clone)]
struct Book {
    shelf: Shelf,
    wal: WalRef,
    options: TreeOptions,
    now: Millis,
}

impl Book {
    async fn read(&self, tx: TxId) -> Result<Option<Decision>> {
        Ok(self
            .shelf
            .read(&self.shelf.decision_key(tx), "a decision")
            .await?
            .map(|(decision, _)| decision))
    }

    fn has_lapsed(&self, since: Millis) -> bool {
        since.after(self.options.decision_retention) <= self.now
    }

    async fn prune(&self) -> Result<()> {
        loop {
            let mut batch = self.shelf.store.batch();
            for (key, row) in self.shelf.first(Kind::Decision, &[], PRUNE_ROWS).await? {
                let decision: Decision = self.shelf.decode(&row.value, "a decision")?;
                if self.has_lapsed(decision.made) {
                    batch.delete(key);
                }
            }
            if batch.writes.is_empty() {
                return Ok(());
            }
            self.shelf.store.commit(batch).await?;
        }
    }
}
