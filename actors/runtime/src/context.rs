//! What the runtime offers to one activation.

use std::{
    any::type_name,
    mem,
    time::{Duration, SystemTime},
};

use uuid::Uuid;

use crate::{
    Client, DeactivationReason, Error, Grain, GrainId, GrainRef, IntoKey, Result, Schedule, Timer,
    TimerFn, activation::Life, reminder, storage::Store,
};

/// An activation's link to its silo. A field of this type is filled in by `#[derive(Grain)]`.
///
/// Take time, randomness, ids and tasks from here, and a grain replays from a seed.
pub struct Context<G: Grain> {
    pub(crate) life: Life,
    key: G::Key,
}

impl<G: Grain> Clone for Context<G> {
    fn clone(&self) -> Self {
        Self::new(self.life.clone(), self.key.clone())
    }
}

impl<G: Grain> Context<G> {
    pub(crate) fn new(life: Life, key: G::Key) -> Self {
        Self { life, key }
    }

    /// The grain's key.
    pub fn key(&self) -> &G::Key {
        &self.key
    }

    /// The grain's type and key, as text.
    pub fn id(&self) -> GrainId {
        self.life.slot.id()
    }

    /// The silo that hosts this activation.
    pub fn client(&self) -> Client {
        Client { node: self.life.slot.node().clone() }
    }

    /// Refers to another grain.
    pub fn grain<H: Grain>(&self, key: impl IntoKey<H::Key>) -> H::Ref {
        self.client().grain::<H>(key)
    }

    /// Refers to this grain, for its background tasks and one-way calls.
    pub fn this(&self) -> G::Ref {
        GrainRef::new(self.life.slot.clone()).into()
    }

    /// The service of this type, as an `#[inject]` field gets it.
    pub fn service<T: Clone + 'static>(&self) -> Result<T> {
        self.client().service().ok_or_else(|| {
            let service = type_name::<T>();
            Error::failed(format!("`{}` needs a `{service}`; call `SiloBuilder::service`", G::NAME))
        })
    }

    /// The silo's wall clock. For intervals, use `tokio::time`.
    pub fn now(&self) -> SystemTime {
        self.life.slot.node().clock.now()
    }

    /// A random number.
    pub fn random(&self) -> u64 {
        self.life.slot.node().random()
    }

    /// A random UUID.
    pub fn uuid(&self) -> Uuid {
        self.client().uuid()
    }

    /// Runs a task beside the grain's turns, until it finishes or the activation ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.life.spawn(task);
    }

    /// Runs a method, such as `Self::flush`, as a turn of its own on a schedule. The period counts
    /// from the end of each tick. An error is logged, and the timer goes on until the activation
    /// ends.
    pub fn timer(&self, schedule: Schedule, method: impl for<'a> TimerFn<'a, G>) -> Timer {
        Timer::start(&self.life, schedule, method)
    }

    /// Sets a durable reminder, in place of any other of this name. The name is that of a
    /// `#[reminder]` method, or that followed by `/` and any text.
    pub async fn remind(&self, name: &str, schedule: Schedule) -> Result<()> {
        reminder::set(&self.life, name, schedule).await
    }

    /// Removes a reminder. Once this returns, it never ticks again.
    pub async fn forget(&self, name: &str) -> Result<()> {
        reminder::remove(&self.life, name).await
    }

    /// The names of this grain's reminders, in order.
    pub async fn reminders(&self) -> Result<Vec<String>> {
        reminder::list(&self.life).await
    }

    /// Ends the activation after its running turns. Queued calls go to the next one.
    pub fn deactivate(&self) {
        self.life.close(DeactivationReason::Requested);
    }

    /// Like [`deactivate`](Self::deactivate), for an activation whose memory cannot be trusted:
    /// it can no longer write, and no hook runs.
    pub fn discard(&self) {
        self.life.close(DeactivationReason::Faulted);
    }

    /// Keeps the activation from being collected as idle for this long.
    pub fn stay_active(&self, duration: Duration) {
        let until = self.life.slot.node().uptime().after(duration);
        self.life.with(|state| state.extras().stay_until = until);
    }

    /// Says how many bytes the activation holds, which count against
    /// [`max_weight`](crate::SiloOptions::max_weight).
    pub fn set_weight(&self, bytes: usize) {
        let budget = &self.life.slot.node().budget;
        self.life
            .with(|state| budget.reweigh(mem::replace(&mut state.extras().weight, bytes), bytes));
    }

    /// Whether the activation has neither ended nor been discarded.
    pub fn is_live(&self) -> bool {
        self.life.is_live()
    }

    /// The default provider's rows, for a grain that needs more than
    /// [`Persistent`](crate::Persistent) state.
    pub fn store(&self) -> Store {
        Store::of(&self.life, 0)
    }

    /// A named provider's rows.
    pub fn store_on(&self, provider: &str) -> Result<Store> {
        let index = self.life.slot.node().provider_named(provider).ok_or_else(|| {
            Error::failed(format!("no provider is named `{provider}`; call `named_storage`"))
        })?;
        Ok(Store::of(&self.life, index))
    }
}
