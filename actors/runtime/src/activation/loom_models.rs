//! Every interleaving of the hand-overs between threads, on the shipped state machines and lock.

use loom::{
    cell::UnsafeCell,
    sync::Arc,
    thread::{self, JoinHandle},
};

use super::turns::{Lent, Queued, Step, Turns};
use crate::{
    Access, DeactivationReason,
    sync::Mutex,
    tasks::pool::{Handover, Pool},
};

struct Call(Access);

impl Queued for Call {
    fn access(&self) -> Access {
        self.0
    }
}

/// loom fails the model if one thread writes the cell while another uses it.
struct Slot {
    turns: Mutex<Turns<Call, ()>>,
    memory: UnsafeCell<()>,
    served: Mutex<u32>,
    activations: Mutex<u32>,
}

impl Slot {
    fn cold() -> Arc<Self> {
        let (turns, memory) = (Mutex::new(Turns::new(0)), UnsafeCell::new(()));
        Arc::new(Self { turns, memory, served: Mutex::new(0), activations: Mutex::new(0) })
    }

    fn active() -> Arc<Self> {
        let slot = Self::cold();
        slot.call(Access::Exclusive);
        *slot.served.lock() = 0;
        slot
    }

    fn call(&self, access: Access) {
        let lent = self.turns.lock().enter(access);
        let step = match lent {
            Some(lent) => Some(Step::Run(Call(access), lent)),
            None => self.then_next(|turns| turns.queue.push_back(Call(access))),
        };
        self.drive(step);
    }

    fn then_next(&self, report: impl FnOnce(&mut Turns<Call, ()>)) -> Option<Step<Call, ()>> {
        let mut turns = self.turns.lock();
        report(&mut turns);
        turns.next()
    }

    fn drive(&self, mut next: Option<Step<Call, ()>>) {
        while let Some(step) = next {
            match step {
                Step::Run(Call(Access::Reentrant), _) => self.memory.with(|_| ()),
                _ => self.memory.with_mut(|_| ()),
            }
            next = match step {
                Step::Start { .. } => {
                    *self.activations.lock() += 1;
                    self.then_next(|turns| turns.started(()))
                }
                Step::Run(_, Lent { grain, .. }) => {
                    *self.served.lock() += 1;
                    self.then_next(|turns| turns.leave(Some(grain)))
                }
                Step::Stop { .. } => self.then_next(Turns::cool),
            };
        }
    }

    /// The calls served and the activations made, once nothing is left running or queued.
    fn totals(&self, threads: impl IntoIterator<Item = JoinHandle<()>>) -> (u32, u32) {
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(self.turns.lock().load(), 0);
        (*self.served.lock(), *self.activations.lock())
    }
}

fn on_thread(slot: &Arc<Slot>, work: impl FnOnce(&Slot) + 'static) -> JoinHandle<()> {
    let slot = slot.clone();
    thread::spawn(move || work(&slot))
}

#[test]
fn loom_taking_a_turn() {
    for access in [Access::Exclusive, Access::Reentrant] {
        loom::model(move || {
            let slot = Slot::active();
            let other = on_thread(&slot, move |slot| (0..2).for_each(|_| slot.call(access)));
            slot.call(Access::Reentrant);
            slot.call(Access::Exclusive);
            assert_eq!(slot.totals([other]), (4, 1));
        });
    }
}

#[test]
fn loom_handing_a_suspended_turn_to_an_actor() {
    loom::model(|| {
        let slot = Slot::active();
        let suspended = slot.turns.lock().enter(Access::Exclusive).unwrap();
        let caller = on_thread(&slot, |slot| slot.call(Access::Exclusive));
        slot.memory.with_mut(|_| ());
        let actor = on_thread(&slot, |slot| {
            assert_eq!(*slot.served.lock(), 0, "a queued call overtook the suspended turn");
            slot.drive(Some(Step::Run(Call(Access::Exclusive), suspended)));
        });
        assert_eq!(slot.totals([caller, actor]), (2, 1));
    });
}

#[test]
fn loom_waking_a_turn_as_it_is_handed_over() {
    loom::model(|| {
        let handover = Arc::new(Mutex::new(Handover::default()));
        let wakers = [handover.clone(), handover.clone()];
        let wakers = wakers.map(|handover| thread::spawn(move || handover.lock().wake()));
        let roused_by_caller = handover.lock().leave("turn", false).unwrap();
        let roused =
            wakers.map(|waker| waker.join().unwrap()).into_iter().chain([roused_by_caller]);
        assert_eq!(roused.filter(|roused| *roused).count(), 1);
    });
}

#[test]
fn loom_enqueueing_against_deactivation() {
    loom::model(|| {
        let slot = Slot::active();
        let collector = on_thread(&slot, |slot| {
            slot.drive(slot.then_next(|turns| _ = turns.close(DeactivationReason::Idle)));
        });
        (0..2).for_each(|_| slot.call(Access::Exclusive));
        let (served, activations) = slot.totals([collector]);
        assert_eq!(served, 2);
        assert_eq!(slot.turns.lock().is_cold(), activations == 1);
    });
}

#[test]
fn loom_racing_activations() {
    loom::model(|| {
        let slot = Slot::cold();
        let other = on_thread(&slot, |slot| slot.call(Access::Exclusive));
        slot.call(Access::Reentrant);
        assert_eq!(slot.totals([other]), (2, 1));
    });
}

#[test]
fn loom_retiring_an_actor() {
    loom::model(|| {
        let pool = Arc::new(Mutex::new(Pool::new(1)));
        let first = pool.lock().lease(Some).unwrap();
        let (actor_side, sweep_side) = (pool.clone(), pool.clone());
        let actor = thread::spawn(move || actor_side.lock().give_back(first, first));
        let sweep = thread::spawn(move || sweep_side.lock().retire_idle());
        let busy = pool.lock().lease(Some).unwrap();
        assert_eq!(actor.join().unwrap(), None);
        let retired = sweep.join().unwrap();
        assert!(!retired.contains(&busy), "an actor with work in its mailbox was stopped");
        let mut stopped = [retired, pool.lock().close()].concat();
        stopped.sort_unstable();
        assert!(stopped.into_iter().eq(1..=busy), "each actor is stopped exactly once");
    });
}
