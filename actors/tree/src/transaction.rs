//! Atomic writes that are too large, or come too gradually, for one record.

use std::sync::Arc;

use grainery::Fault;
use grainery_model::TxId;

use crate::{
    Result, TreeError, TxStatus, Write,
    limits::{self, MAX_TRANSACTION_BYTES, MAX_TRANSACTION_OPS},
    link::{Link, Retry},
    registry::{Outcome, Registry},
    write::{Plan, Shape},
};

/// Writes that are stored and replicated as they are prepared, and become visible all at once.
///
/// It takes no locks: the commit counts as one write to all its keys. If it is dropped, or its
/// node dies, the tree aborts it after
/// [`transaction_timeout`](crate::TreeOptions::transaction_timeout).
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction {
    id: TxId,
    link: Arc<Link>,
    prepares: u64,
    writes: usize,
    bytes: usize,
    /// A prepare failed or was cancelled, so only some of its writes may be held.
    broken: bool,
}

impl Transaction {
    pub(crate) fn new(link: Arc<Link>) -> Self {
        let id = TxId { began: link.now(), nonce: link.client.random() };
        Self { id, link, prepares: 0, writes: 0, bytes: 0, broken: false }
    }

    /// Its id, for [`Tree::transaction_status`](crate::Tree::transaction_status).
    pub fn id(&self) -> TxId {
        self.id
    }

    /// Stores writes durably, unseen. After any failure the transaction can only abort.
    pub async fn prepare(&mut self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        let plan = self.plan(writes).inspect_err(|_| self.broken = true)?;
        self.send(plan).await
    }

    /// Makes every prepared write visible in one step.
    pub async fn commit(self) -> Result<()> {
        if self.broken {
            return self.abort().await.and(Err(TreeError::Aborted));
        } else if self.prepares == 0 {
            return Ok(());
        }
        match self.decide(Outcome::Commit { prepares: self.prepares }).await {
            Ok(TxStatus::Committed) => Ok(()),
            Ok(TxStatus::Aborted) => Err(TreeError::Aborted),
            Ok(_) => Err(TreeError::MaybeWritten(Fault::Timeout)),
            Err(TreeError::Unavailable(fault)) => Err(TreeError::MaybeWritten(fault)),
            Err(other) => Err(TreeError::MaybeWritten(Fault::Failed(other.to_string()))),
        }
    }

    /// Drops every prepared write. If this fails, the timeout does it.
    pub async fn abort(self) -> Result<()> {
        self.decide(Outcome::Abort).await.map(drop)
    }

    /// Writes all or nothing, as a single record where that is enough.
    pub(crate) async fn run(mut self, writes: impl IntoIterator<Item = Write>) -> Result<()> {
        let plan = self.plan(writes)?;
        if plan.parts.len() <= 1 {
            return plan.send(&self.link, Shape::Together).await.map(drop);
        }
        match self.send(plan).await {
            Ok(()) => self.commit().await,
            Err(error) => {
                // It never asked to commit, so it aborts even if this fails too.
                let _ = self.abort().await;
                Err(error)
            }
        }
    }

    fn plan(&self, writes: impl IntoIterator<Item = Write>) -> Result<Plan> {
        Plan::new(&self.link, Shape::Together, writes, |plan| {
            let (writes, bytes) = (self.writes + plan.writes, self.bytes + plan.bytes);
            limits::within("a transaction's number of writes", writes, MAX_TRANSACTION_OPS)?;
            limits::within("a transaction's size in bytes", bytes, MAX_TRANSACTION_BYTES)
        })
    }

    async fn send(&mut self, plan: Plan) -> Result<()> {
        if std::mem::replace(&mut self.broken, true) {
            return Err(TreeError::Aborted);
        }
        if plan.parts.iter().any(|part| part.clears_a_counter()) {
            let rule = "a counter can be deleted only by an atomic write that fits one record";
            return Err(TreeError::Invalid(rule.into()));
        }
        if self.prepares == 0 {
            self.link = self.link.resolve().await?;
        }
        (self.writes, self.bytes) = (self.writes + plan.writes, self.bytes + plan.bytes);
        self.prepares += plan.parts.len() as u64;
        plan.send(&self.link, Shape::Prepare(self.id)).await.map_err(|error| match error {
            TreeError::MaybeWritten(fault) => TreeError::Unavailable(fault),
            other => other,
        })?;
        self.broken = false;
        Ok(())
    }

    async fn decide(&self, wish: Outcome) -> Result<TxStatus> {
        let registry = &self.link.client.grain::<Registry>(&self.link.shelf.tree);
        Retry::Stubbornly.run(|| async move { Ok(registry.decide(self.id, wish).await?) }).await
    }
}
