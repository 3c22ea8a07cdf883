//! The traits that make a type a grain. The macros write their implementations.

use std::{any::Any, marker::PhantomData, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Context, Deferred, GrainOptions, GrainRef, Key, Result, Tick, activation::Slot, call::Handler,
};

/// A grain type: its name, its key and how an activation is built. Use `#[derive(Grain)]`.
pub trait Grain: Methods {
    /// The type's identity in storage and between silos. Renaming the Rust type changes nothing.
    const NAME: &'static str;

    /// What tells this type's grains apart.
    type Key: Key;

    /// The typed reference through which it is called.
    type Ref: From<GrainRef<Self>>;

    /// Changes the type's defaults. [`SiloBuilder::grain_with`](crate::SiloBuilder::grain_with)
    /// can change them again.
    fn options(_options: &mut GrainOptions) {}

    /// Builds an activation and loads its state.
    fn create(context: Context<Self>) -> impl Future<Output = Result<Self>> + Send;
}

/// A grain's calls, hooks and reminders. Use `#[grainery::methods]`.
#[diagnostic::on_unimplemented(
    message = "the grain `{Self}` has no methods",
    note = "add `#[grainery::methods] impl {Self} {{ ... }}`"
)]
pub trait Methods: Sized + Send + Sync + 'static {
    /// The names of its reminder methods.
    const REMINDERS: &'static [&'static str] = &[];

    /// Finds the method for a call that came from another node.
    fn handler(method: &str) -> Option<Handler>;

    /// Runs after the state is loaded and before the first call.
    fn on_activate(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs after the last call, unless the silo crashed or the activation was discarded.
    fn on_deactivate(
        &mut self,
        _reason: DeactivationReason,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs the reminder method with this name, one of [`REMINDERS`](Self::REMINDERS).
    fn on_reminder(
        &mut self,
        _method: &str,
        _tick: Tick,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// One method of the grain `G`.
pub trait Method<G>: 'static {
    /// Its identity between silos.
    const NAME: &'static str;

    /// Which other turns may overlap it.
    const ACCESS: Access = Access::Exclusive;

    /// Whether it may start on the caller's thread.
    const INLINE: bool = true;

    /// Whether its turn may have to wait. If not, it needs no allocation.
    const SUSPENDS: bool = true;

    /// Its arguments, as a tuple.
    type Args: Message;

    /// What it returns.
    type Ok: Message;

    /// Its own error.
    type Err: Message;

    /// Runs one turn.
    fn run(
        turn: Turn<'_, G>,
        args: Self::Args,
    ) -> impl Future<Output = Deferred<Self::Ok, Self::Err>> + Send;
}

/// A value that can cross between silos.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed to or from a grain",
    note = "arguments and results must be owned, `Send`, `Serialize` and `Deserialize`"
)]
pub trait Message: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Message for T {}

/// Which turns may overlap a method's turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// None.
    Exclusive,
    /// Any other reentrant turn.
    Reentrant,
    /// Reentrant turns that are part of its own call chain.
    Chain,
}

/// Why an activation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum DeactivationReason {
    /// It was not called for its idle time.
    Idle,
    /// The grain or a caller asked for it.
    Requested,
    /// The silo is over its budget of activations or memory.
    Pressure,
    /// It is being moved to another silo.
    Moved,
    /// Its silo is stopping.
    SiloStopping,
    /// It panicked or a write failed. Its memory cannot be trusted, so no hook runs.
    Faulted,
}

/// An activation's value. The runtime forgets its type, so that its machinery is compiled once.
pub(crate) type Instance = Arc<Hosted<dyn Any + Send + Sync>>;

/// A grain with its slot, so that a turn that owns the grain need count no other reference.
pub(crate) struct Hosted<G: ?Sized> {
    pub slot: Arc<Slot>,
    pub grain: G,
}

/// A method's hold on its grain for one turn.
pub struct Turn<'a, G> {
    instance: &'a mut Instance,
    grain: PhantomData<fn() -> G>,
}

impl<'a, G: 'static> Turn<'a, G> {
    pub(crate) fn new(instance: &'a mut Instance) -> Self {
        Self { instance, grain: PhantomData }
    }

    pub(crate) fn slot(&self) -> &Arc<Slot> {
        &self.instance.slot
    }

    /// The grain, for a method of any [`Access`].
    pub fn shared(&self) -> &G {
        self.instance.grain.downcast_ref().expect("a slot holds the type that was registered")
    }

    /// The grain, for a method whose access is [`Access::Exclusive`].
    ///
    /// # Panics
    /// In a reentrant turn.
    pub fn exclusive(&mut self) -> &mut G {
        let hosted = Arc::get_mut(self.instance).expect("a reentrant turn must use `Turn::shared`");
        hosted.grain.downcast_mut().expect("a slot holds the type that was registered")
    }

    pub(crate) fn instance(&mut self) -> &mut Instance {
        self.instance
    }
}
