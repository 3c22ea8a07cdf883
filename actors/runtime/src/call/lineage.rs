//! What a call inherits from its caller: the turns that wait for it, and the request context.

use std::{
    any::Any,
    collections::BTreeMap,
    future::poll_fn,
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    sync::Arc,
    task::{self, Poll},
};

use scoped_tls_hkt::scoped_thread_local;
use serde::{Deserialize, Serialize};

use crate::{GrainId, activation::Slot};

// Set around each poll, because a turn moves from its caller's task to an actor's.
scoped_thread_local!(static CURRENT: for<'a> &'a Frame<'a>);

/// Named values that follow a request through every call that it causes, across silos.
///
/// ```
/// use grainery_runtime::RequestContext;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() {
/// let request = RequestContext::current().with("tenant", "north");
/// request.scope(async {
///     assert_eq!(RequestContext::current().get("tenant"), Some("north"));
/// }).await;
/// # }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestContext(Option<Arc<BTreeMap<String, String>>>);

impl RequestContext {
    /// The context of the running turn or [`scope`](Self::scope), or an empty one.
    pub fn current() -> Self {
        Frame::read(|frame| frame.lineage.context.clone()).unwrap_or_default()
    }

    /// Looks a value up.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.as_ref()?.get(name).map(String::as_str)
    }

    /// Adds or replaces a value.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Arc::make_mut(self.0.get_or_insert_default()).insert(name.into(), value.into());
        self
    }

    /// Runs `work` with this context, which every call that it makes carries.
    pub async fn scope<T>(self, work: impl Future<Output = T>) -> T {
        let spell = Frame::read(|frame| frame.spell()).flatten();
        let lineage = Frame::read(|frame| frame.lineage.clone()).unwrap_or_default();
        let turn = spell.as_ref().map(|spell| (&spell.slot, spell.epoch));
        let frame = Frame { turn, lineage: &Lineage { context: self, ..lineage } };
        let mut work = pin!(work);
        poll_fn(|cx| CURRENT.set(&frame, || work.as_mut().poll(cx))).await
    }
}

/// One unbroken spell of a grain being busy.
struct Spell {
    slot: Arc<Slot>,
    epoch: u64,
}

#[derive(Clone, Serialize, Deserialize)]
struct RemoteSpell {
    grain: GrainId,
    node: u64,
    epoch: u64,
}

/// The turns that wait for a call, nearest first.
enum Chain {
    Local(Spell, Option<Arc<Chain>>),
    Remote(Vec<RemoteSpell>),
}

impl Drop for Chain {
    // In a loop, so that a long chain cannot overflow the stack.
    fn drop(&mut self) {
        let detach = |chain: &mut Chain| match chain {
            Chain::Local(_, rest) => rest.take(),
            Chain::Remote(_) => None,
        };
        let mut rest = detach(self);
        while let Some(mut chain) = rest.and_then(Arc::into_inner) {
            rest = detach(&mut chain);
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Lineage {
    chain: Option<Arc<Chain>>,
    context: RequestContext,
    /// Ties together the spans of one request on different silos.
    pub trace: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct WireLineage(Vec<RemoteSpell>, RequestContext, Option<u64>);

impl Lineage {
    /// For a call that the running code waits for.
    #[inline]
    pub fn current() -> Self {
        Frame::read(|frame| frame.lineage_of_callee()).unwrap_or_default()
    }

    /// For a call that nobody waits for.
    pub fn detached() -> Self {
        Frame::read(|frame| Self { chain: None, ..frame.lineage.clone() }).unwrap_or_default()
    }

    fn links(&self) -> impl Iterator<Item = &Chain> {
        iter::successors(self.chain.as_deref(), |chain| match chain {
            Chain::Local(_, rest) => rest.as_deref(),
            Chain::Remote(_) => None,
        })
    }

    pub fn caller(&self) -> Option<GrainId> {
        match self.chain.as_deref()? {
            Chain::Local(spell, _) => Some(spell.slot.id()),
            Chain::Remote(spells) => Some(spells.first()?.grain.clone()),
        }
    }

    /// Whether the spell that `slot` is in waits for this call.
    pub fn includes(&self, slot: &Slot, epoch: u64) -> bool {
        self.links().any(|chain| match chain {
            Chain::Local(spell, _) => spell.epoch == epoch && std::ptr::eq(&*spell.slot, slot),
            Chain::Remote(spells) => spells.iter().any(|spell| {
                spell.epoch == epoch && spell.node == slot.host_tag() && slot.is(&spell.grain)
            }),
        })
    }

    /// The calls that lead from `grain` back to it.
    pub fn cycle(&self, grain: GrainId) -> Vec<GrainId> {
        let callers = self.spells().into_iter().map(|spell| spell.grain);
        let mut cycle = vec![grain.clone()];
        cycle.extend(callers.take_while(|caller| *caller != grain));
        cycle.push(grain);
        cycle.reverse();
        cycle
    }

    fn spells(&self) -> Vec<RemoteSpell> {
        let mut spells = Vec::new();
        for chain in self.links() {
            match chain {
                Chain::Local(Spell { slot, epoch }, _) => {
                    spells.push(RemoteSpell {
                        grain: slot.id(),
                        node: slot.host_tag(),
                        epoch: *epoch,
                    });
                }
                Chain::Remote(rest) => spells.extend_from_slice(rest),
            }
        }
        spells
    }

    pub fn to_wire(&self) -> WireLineage {
        WireLineage(self.spells(), self.context.clone(), self.trace)
    }
}

impl From<WireLineage> for Lineage {
    fn from(WireLineage(spells, context, trace): WireLineage) -> Self {
        let chain = (!spells.is_empty()).then(|| Arc::new(Chain::Remote(spells)));
        Self { chain, context, trace }
    }
}

/// The surroundings in which a grain's code is polled.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    turn: Option<(&'a Arc<Slot>, u64)>,
    lineage: &'a Lineage,
}

impl<'a> Frame<'a> {
    /// For a grain's background task, which holds no turn.
    pub const BACKGROUND: Self = Self {
        turn: None,
        lineage: &Lineage { chain: None, context: RequestContext(None), trace: None },
    };

    #[inline]
    pub fn turn(slot: &'a Arc<Slot>, epoch: u64, lineage: &'a Lineage) -> Self {
        Self { turn: Some((slot, epoch)), lineage }
    }

    #[inline]
    fn read<T>(read: impl FnOnce(Frame<'_>) -> T) -> Option<T> {
        CURRENT.is_set().then(|| CURRENT.with(|frame| read(*frame)))
    }

    fn spell(self) -> Option<Spell> {
        self.turn.map(|(slot, epoch)| Spell { slot: slot.clone(), epoch })
    }

    fn lineage_of_callee(self) -> Lineage {
        let mut lineage = self.lineage.clone();
        if let Some(spell) = self.spell() {
            lineage.chain = Some(Arc::new(Chain::Local(spell, lineage.chain)));
        }
        lineage
    }

    /// Polls a grain's code. A panic comes back as its message.
    #[inline]
    pub fn poll<F: Future + ?Sized>(
        self,
        code: Pin<&mut F>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<F::Output, String>> {
        let mut polled = Poll::Pending;
        match catch_unwind(AssertUnwindSafe(|| CURRENT.set(&self, || polled = code.poll(cx)))) {
            Ok(()) => polled.map(Ok),
            Err(panic) => Poll::Ready(Err(panic_message(&*panic))),
        }
    }

    /// It takes a pinned future, because an `async fn` would make room for two copies.
    pub fn run<T>(
        self,
        mut code: impl Future<Output = T> + Unpin,
    ) -> impl Future<Output = Result<T, String>> {
        poll_fn(move |cx| self.poll(Pin::new(&mut code), cx))
    }
}

pub(super) fn panic_message(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<&str>().copied();
    text.or(panic.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message").to_owned()
}
