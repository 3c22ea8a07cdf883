//! The pure types of flow control.

use std::num::NonZeroU64;

use futures::FutureExt;
use grainery_replication::flow::{Bandwidth, BatchController, Pace, ShipWindow};
use grainery_tree::model::{Origin, SiteId, Vector};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use tokio::time::Instant;

use crate::support::*;

fn options(tune: impl FnOnce(&mut ReplicationOptions)) -> ReplicationOptions {
    let mut options = ReplicationOptions::default();
    options.ship_batch_size = 100;
    tune(&mut options);
    options
}

fn hints(suggested_batch_size: Option<i32>, pause_for_ms: Option<i32>) -> Hints {
    Hints { suggested_batch_size, pause_for_ms }
}

const ORIGIN: Origin = Origin { site: SiteId(1), incarnation: 1 };

fn upto(seq: u64) -> Vector {
    [(ORIGIN, seq)].into_iter().collect()
}

/// Runs lines of `command argument -> state` against a window that allows three batches.
fn window_scenario(script: &str) {
    let mut window = ShipWindow::new(Vector::default());
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (command, expected) = line.split_once("->").unwrap();
        match command.split_whitespace().collect::<Vec<_>>()[..] {
            ["resume", seq] => window.resume(upto(seq.parse().unwrap())),
            ["send", seq] => window.send(upto(seq.parse().unwrap())),
            ["ack", seq] => drop(window.answer(Some(&upto(seq.parse().unwrap())))),
            ["lose"] => drop(window.answer(None)),
            _ => panic!("unknown command in `{line}`"),
        }
        let room = match (window.is_stopped(), window.has_room(3)) {
            (true, _) => "stopped",
            (false, true) => "open",
            (false, false) => "full",
        };
        let (cursor, sent) = (window.cursor().get(ORIGIN), window.sent().get(ORIGIN));
        let state =
            format!("cursor {cursor}, sent {sent}, {} in flight, {room}", window.in_flight());
        assert_eq!(state, expected.trim(), "after `{line}`");
    }
}

#[test]
fn the_window_fills_and_the_cursor_follows_the_acks() {
    window_scenario(
        "resume 0 -> cursor 0, sent 0, 0 in flight, open
         send 10  -> cursor 0, sent 10, 1 in flight, open
         send 20  -> cursor 0, sent 20, 2 in flight, open
         send 30  -> cursor 0, sent 30, 3 in flight, full
         ack 10   -> cursor 10, sent 30, 2 in flight, open
         ack 30   -> cursor 30, sent 30, 1 in flight, open
         ack 30   -> cursor 30, sent 30, 0 in flight, open",
    );
}

#[test]
fn a_loss_stops_the_cursor_whatever_later_acks_say() {
    window_scenario(
        "resume 0  -> cursor 0, sent 0, 0 in flight, open
         send 10   -> cursor 0, sent 10, 1 in flight, open
         send 20   -> cursor 0, sent 20, 2 in flight, open
         send 30   -> cursor 0, sent 30, 3 in flight, full
         ack 10    -> cursor 10, sent 30, 2 in flight, open
         lose      -> cursor 10, sent 30, 1 in flight, stopped
         ack 30    -> cursor 10, sent 30, 0 in flight, stopped
         resume 30 -> cursor 30, sent 30, 0 in flight, open",
    );
}

#[test]
fn an_ack_that_falls_short_is_a_refusal_and_a_wiped_peer_is_believed() {
    window_scenario(
        "resume 40 -> cursor 40, sent 40, 0 in flight, open
         send 50   -> cursor 40, sent 50, 1 in flight, open
         ack 0     -> cursor 40, sent 50, 0 in flight, stopped
         resume 0  -> cursor 0, sent 0, 0 in flight, open",
    );
}

#[test]
fn the_defaults_are_the_documented_ones() {
    let options = ReplicationOptions::default();
    assert_eq!(options.ship_max_in_flight, 1);
    assert!(options.adaptive_batch_sizing_enabled);
    assert_eq!(options.adaptive_batch_increment, 8);
    assert_eq!(options.adaptive_batch_decrease_factor, 0.5);
    assert_eq!(options.adaptive_batch_latency_threshold, SECOND);
    assert_eq!(options.adaptive_batch_window_length, 16);
    let saturation = SaturationOptions {
        throttled_batch_ratio: 0.5,
        throttled_pause_ms: 50,
        saturated_batch_size: 1,
        saturated_pause_ms: 500,
    };
    assert_eq!(options.saturation, saturation);
    let retry = RetryOptions { max_attempts: 4, initial_delay: 500 * MS, max_delay: 30 * SECOND };
    assert_eq!(options.bootstrap_transient_retry, retry);
    assert_eq!((options.bootstrap_tick, options.keepalive), (2 * SECOND, MINUTE));
    assert_eq!(options.operator_reseed_min_interval, MINUTE);
}

/// The sizes after each event: an ack with its latency in ms, or `None` for a failure.
fn sizes(options: &ReplicationOptions, events: &[Option<u32>]) -> Vec<usize> {
    let mut controller = BatchController::new(options);
    let after = |event: &Option<u32>| {
        match event {
            Some(latency) => controller.acked(*latency * MS),
            None => controller.failed(),
        }
        controller.size()
    };
    events.iter().map(after).collect()
}

#[test]
fn failures_halve_the_size_and_prompt_acks_add_to_it() {
    let options = options(|_| {});
    assert_eq!(sizes(&options, &[Some(5), Some(1000), Some(1000)]), [100, 100, 100]);
    assert_eq!(sizes(&options, &[None; 8]), [50, 25, 12, 6, 3, 1, 1, 1]);
    let recovery = [None, Some(5), Some(5), Some(5), Some(5), Some(5), Some(5), Some(5)];
    assert_eq!(sizes(&options, &recovery), [50, 58, 66, 74, 82, 90, 98, 100]);
}

#[test]
fn the_size_follows_the_mean_latency_of_the_last_acks() {
    let options = options(|options| options.adaptive_batch_window_length = 3);
    let acks = [10, 10, 2000, 2000, 10, 10, 10].map(Some);
    assert_eq!(sizes(&options, &acks), [100, 100, 100, 50, 25, 33, 41]);
    assert_eq!(sizes(&options, &[Some(1001)]), [50]);
}

#[test]
fn without_adaptation_the_size_is_static() {
    let options = options(|options| options.adaptive_batch_sizing_enabled = false);
    assert_eq!(sizes(&options, &[None, Some(9000), Some(1)]), [100, 100, 100]);
}

#[test]
fn a_suggestion_caps_the_batch_and_narrows_the_window_until_it_is_withdrawn() {
    let mut pace = Pace::new(&options(|options| options.ship_max_in_flight = 8), 1);
    let steps = [
        (Some(10), (10, 1)),
        (None, (100, 8)),
        (Some(500), (100, 1)),
        (Some(0), (100, 8)),
        (Some(1), (1, 1)),
        (Some(-3), (100, 8)),
    ];
    for (suggestion, expected) in steps {
        pace.hinted(hints(suggestion, None), Instant::now());
        assert_eq!((pace.batch_size(), pace.window()), expected, "after {suggestion:?}");
    }
    pace.batch_failed();
    pace.hinted(hints(Some(70), None), Instant::now());
    assert_eq!(pace.batch_size(), 50, "the least of the three caps rules");
}

#[test]
fn a_pause_extends_the_wait_and_never_shortens_it() {
    let now = Instant::now();
    let mut pace = Pace::new(&options(|options| options.ship_backoff_initial = 5 * SECOND), 1);
    pace.hinted(hints(None, Some(-1)), now);
    assert_eq!(pace.held_until(now), None);

    pace.back_off(now);
    let backoff = pace.held_until(now).unwrap();
    pace.hinted(hints(None, Some(50)), now);
    assert_eq!(pace.held_until(now), Some(backoff));

    pace.batch_acked(MS);
    assert_eq!(pace.held_until(now), Some(now + 50 * MS), "a success clears only the backoff");
    pace.hinted(hints(None, Some(10)), now);
    assert_eq!(pace.held_until(now), Some(now + 50 * MS));
    assert_eq!(pace.held_until(now + 50 * MS), None);

    pace.hinted(hints(None, Some(i32::MAX)), now);
    assert_eq!(pace.held_until(now), Some(now + Hints::MAX_PAUSE));
}

#[test]
fn backoff_doubles_with_jitter_up_to_its_limit() {
    let (now, mut pace) = (Instant::now(), Pace::new(&options(|_| {}), 7));
    for least in [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000] {
        pace.back_off(now);
        let delay = pace.held_until(now).unwrap() - now;
        assert!(delay + MS >= least * MS && delay <= 2 * least * MS, "{delay:?} for {least} ms");
    }
    pace.recovered();
    pace.back_off(now);
    assert!(pace.held_until(now).unwrap() <= now + 200 * MS);
}

#[test]
fn bandwidth_spaces_chunks_and_saves_nothing_up() {
    let now = Instant::now();
    let mut link = Bandwidth::new(NonZeroU64::new(1000).unwrap(), now);
    assert_eq!(link.book(500, now), now + 500 * MS);
    assert_eq!(link.book(2000, now), now + 2500 * MS);
    assert_eq!(link.book(1000, now + MINUTE), now + MINUTE + SECOND);
}

fn ask(
    policy: impl FlowControlPolicy,
    state: Option<WalState>,
    options: &ReplicationOptions,
) -> Hints {
    let context = FlowContext {
        tree: T,
        origin: "a",
        entry_count: 1,
        apply_duration: Duration::ZERO,
        wal_state: state,
        options,
    };
    policy.evaluate(context).now_or_never().unwrap().unwrap()
}

#[test]
fn the_saturation_policy_maps_each_state_to_its_hints() {
    let options = options(|options| options.ship_batch_size = 101);
    let at = |state| ask(SaturationPolicy, state, &options);
    assert_eq!(at(None), Hints::NONE);
    assert_eq!(at(Some(WalState::Healthy)), Hints::NONE);
    assert_eq!(at(Some(WalState::Throttled)), hints(Some(51), Some(50)));
    assert_eq!(at(Some(WalState::Saturated)), hints(Some(1), Some(500)));
    assert_eq!(ask(NoOpPolicy, Some(WalState::Saturated), &options), Hints::NONE);
}

#[test]
fn the_saturation_policy_clamps_sizes_and_drops_empty_pauses() {
    for (ratio, size, expected) in [(-1.0, 0, 1), (0.0, 0, 1), (f64::NAN, 0, 1), (7.0, 900, 100)] {
        let options = options(|options| {
            options.saturation = SaturationOptions {
                throttled_batch_ratio: ratio,
                throttled_pause_ms: 0,
                saturated_batch_size: size,
                saturated_pause_ms: -5,
            }
        });
        for state in [WalState::Throttled, WalState::Saturated] {
            assert_eq!(ask(SaturationPolicy, Some(state), &options), hints(Some(expected), None));
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Send(u64),
    Arrive,
    LoseBatch,
    LoseAck,
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_cursor_never_passes_what_the_peer_holds(
        limit in 1..6_usize,
        steps in prop::collection::vec(prop_oneof![
            4 => (1..9_u64).prop_map(Step::Send),
            3 => Just(Step::Arrive),
            1 => Just(Step::LoseBatch),
            1 => Just(Step::LoseAck),
        ], 0..200),
    ) {
        let mut window = ShipWindow::new(Vector::default());
        let (mut peer, mut wire) = (0, std::collections::VecDeque::new());
        for step in steps {
            let before = window.cursor().get(ORIGIN);
            if window.is_stopped() && window.in_flight() == 0 {
                window.resume(upto(peer));
            }
            if let Step::Send(count) = step {
                if window.has_room(limit) {
                    let after = window.sent().get(ORIGIN);
                    window.send(upto(after + count));
                    wire.push_back((after, after + count));
                }
            } else if let Some((after, last)) = wire.pop_front() {
                if !matches!(step, Step::LoseBatch) && after <= peer {
                    peer = peer.max(last);
                }
                window.answer(matches!(step, Step::Arrive).then_some(&upto(peer)));
            }
            prop_assert!((before..=peer).contains(&window.cursor().get(ORIGIN)));
            prop_assert!(window.in_flight() == wire.len() && wire.len() <= limit);
        }
    }

    #[test]
    fn the_size_stays_in_bounds_and_always_recovers(
        ceiling in 1..5000_usize,
        factor in 0.01..0.99,
        events in prop::collection::vec((prop::option::of(0..5000_u32), any::<Option<i32>>()), 0..60),
    ) {
        let options = options(|options| {
            options.ship_batch_size = ceiling;
            options.adaptive_batch_decrease_factor = factor;
        });
        let mut pace = Pace::new(&options, 1);
        for (latency, suggestion) in events {
            match latency {
                Some(latency) => pace.batch_acked(latency * MS),
                None => pace.batch_failed(),
            }
            pace.hinted(hints(suggestion, None), Instant::now());
            let cap = suggestion.filter(|size| *size > 0).map_or(ceiling, |size| size as usize);
            prop_assert!((1..=cap.min(ceiling)).contains(&pace.batch_size()));
        }
        pace.hinted(Hints::NONE, Instant::now());
        (0..16 + ceiling.div_ceil(8)).for_each(|_| pace.batch_acked(MS));
        prop_assert_eq!(pace.batch_size(), ceiling);
    }
}
