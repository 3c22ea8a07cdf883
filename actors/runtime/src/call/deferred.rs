//! A reply that can come after its turn has ended.

use tokio::sync::oneshot;

use crate::{Error, Fault, GrainError, Message, Never, Result, observe::Outcome};

/// A method's reply, now or later.
///
/// A method that returns one ends its turn at once, while its caller waits for the [`Promise`].
/// That is how a grain batches writes or serves a long poll without being reentrant.
///
/// ```
/// # extern crate grainery_runtime as grainery;
/// use grainery::{Deferred, Grain, Promise};
///
/// #[derive(Grain)]
/// #[grain(name = "latch", key = String)]
/// struct Latch {
///     waiting: Vec<Promise<u32>>,
/// }
///
/// #[grainery::methods]
/// impl Latch {
///     pub fn wait(&mut self) -> Deferred<u32> {
///         let (promise, reply) = Deferred::new();
///         self.waiting.push(promise);
///         reply
///     }
///
///     pub fn open(&mut self, value: u32) {
///         self.waiting.drain(..).for_each(|promise| promise.resolve(Ok(value)));
///     }
/// }
/// ```
#[must_use = "return it from the method"]
pub struct Deferred<T, E = Never>(State<T, E>);

enum State<T, E> {
    Value(T),
    /// Boxed, so that a small reply travels in registers.
    Failed(Box<Error<E>>),
    Pending(oneshot::Receiver<Deferred<T, E>>),
}

/// The sending side of a [`Deferred`]. If it is dropped, the call fails as aborted.
pub struct Promise<T, E = Never>(oneshot::Sender<Deferred<T, E>>);

impl<T, E> Deferred<T, E> {
    /// A reply that its promise gives later.
    pub fn new() -> (Promise<T, E>, Self) {
        let (sender, receiver) = oneshot::channel();
        (Promise(sender), Self(State::Pending(receiver)))
    }

    /// A reply that is known already.
    #[inline]
    pub fn ready(result: Result<T, E>) -> Self {
        Self::verbatim(result.map_err(Error::after_running))
    }

    /// A reply from the runtime, which alone may say that a call did not run.
    #[inline]
    pub(crate) fn verbatim(result: Result<T, E>) -> Self {
        Self(result.map_or_else(|error| State::Failed(Box::new(error)), State::Value))
    }

    pub(crate) fn into_ready(self) -> std::result::Result<Result<T, E>, Self> {
        match self.0 {
            State::Value(value) => Ok(Ok(value)),
            State::Failed(error) => Ok(Err(*error)),
            State::Pending(_) => Err(self),
        }
    }

    #[inline]
    pub(crate) fn into_value(self) -> std::result::Result<T, Self> {
        match self.0 {
            State::Value(value) => Ok(value),
            _ => Err(self),
        }
    }

    pub(crate) fn outcome_so_far(&self) -> Outcome {
        match &self.0 {
            State::Failed(error) => Outcome::of_error(error),
            State::Value(_) | State::Pending(_) => Outcome::Ok,
        }
    }

    pub(crate) async fn wait(mut self) -> Result<T, E> {
        loop {
            self = match self.0 {
                State::Value(value) => return Ok(value),
                State::Failed(error) => return Err(*error),
                State::Pending(next) => next.await.map_err(|_| Error::MaybeRan(Fault::Aborted))?,
            };
        }
    }
}

impl<T, E> Promise<T, E> {
    /// Answers the call.
    pub fn resolve(self, result: Result<T, E>) {
        self.forward(Deferred::ready(result));
    }

    /// Whether the caller has stopped waiting.
    pub fn is_abandoned(&self) -> bool {
        self.0.is_closed()
    }

    pub(crate) fn forward(self, reply: Deferred<T, E>) {
        // A caller is free to leave.
        let _ = self.0.send(reply);
    }
}

/// A return type that can carry an error.
#[diagnostic::on_unimplemented(
    message = "a grain's method cannot return `{Self}`",
    note = "use `grainery::Result<T>`, or an error type that implements `GrainError`"
)]
pub trait Reply {
    /// The value that the caller gets.
    type Ok: Message;

    /// The grain's own error.
    type Err: Message;

    /// Converts it to the form that the runtime carries.
    fn into_reply(self) -> Deferred<Self::Ok, Self::Err>;
}

impl<T: Message, E: Message> Reply for Deferred<T, E> {
    type Ok = T;
    type Err = E;

    fn into_reply(self) -> Self {
        self
    }
}

impl<T: Message, E: Message> Reply for Result<T, E> {
    type Ok = T;
    type Err = E;

    fn into_reply(self) -> Deferred<T, E> {
        Deferred::ready(self)
    }
}

impl<T: Message, E: GrainError> Reply for std::result::Result<T, E> {
    type Ok = T;
    type Err = E;

    fn into_reply(self) -> Deferred<T, E> {
        Deferred::verbatim(self.map_err(Error::Grain))
    }
}
