//! The shipper grain, against a real receiver.

use tokio::time::Instant;

use crate::support::*;

struct Rig {
    sites: Sites,
    tap: Tap,
    policy: ScriptedPolicy,
}

/// Site a ships batches of 10 to site b, through a tap, under b's scripted policy.
async fn rig(sim: &Sim, tune: fn(&mut ReplicationOptions)) -> Outcome<Rig> {
    let (tap, policy) = (Tap::default(), ScriptedPolicy::default());
    let sites = pair(sim).options(|options| options.ship_batch_size = 10).options(tune);
    let sites = sites.configure_with_link(tap.at("a")).configure(policy.at("b")).start().await?;
    sites.converge(MINUTE).await?;
    tap.take_sent();
    Ok(Rig { sites, tap, policy })
}

impl Rig {
    async fn ship(&self, keys: std::ops::Range<usize>) -> Outcome {
        load(&self.sites.t("a"), keys).await?;
        Ok(self.sites.converge(10 * MINUTE).await?)
    }

    async fn cursor(&self) -> Outcome<u64> {
        Ok(self.sites.peer("a", "b").await?.acked.iter().map(|(_, seq)| seq).sum())
    }
}

#[sim::test(seeds = 2)]
async fn without_hints_batches_are_full_and_never_overlap(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    rig.ship(0..35).await?;
    let batches = rig.tap.take_batches();
    assert_eq!(batches.iter().map(|sent| sent.push.count).collect::<Vec<_>>(), [10, 10, 10, 5]);
    assert!(batches.iter().all(|sent| sent.in_flight == 1));
    assert_eq!(rig.sites.agree().await?.len(), 35);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn batches_are_bounded_in_bytes_and_a_larger_record_travels_alone(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_batch_bytes = 2500).await?;
    let values = [1000, 1000, 1000, 9000, 1000].map(|size| vec![7; size]);
    rig.sites.t("a").put_many(values.iter().enumerate().map(|(n, value)| (key(n), value))).await?;
    assert_eq!(rig.sites.agree().await?.len(), 5);
    assert_eq!(rig.tap.take_sizes(), [2, 1, 1, 1]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_write_wakes_the_shipper_and_an_idle_one_only_sends_heartbeats(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    sim.advance(MINUTE + 3 * SECOND).await;
    let idle = rig.tap.take_sent();
    assert!(idle.len() == 6 && idle.iter().all(|sent| sent.push.is_heartbeat()), "{idle:?}");

    rig.sites.t("a").put("key", "value").await?;
    sim.advance(100 * MS).await;
    assert!(rig.sites.t("b").get("key").await?.is_some());
    Ok(())
}

#[sim::test(seeds = 2)]
async fn hints_shape_the_following_batches_until_they_are_withdrawn(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_max_in_flight = 4).await?;
    rig.policy.hint(Some(3), Some(200));
    rig.ship(0..1).await?;
    rig.tap.take_sent();
    rig.ship(1..11).await?;
    let batches = rig.tap.take_batches();
    assert_eq!(batches.iter().map(|sent| sent.push.count).collect::<Vec<_>>(), [3, 3, 3, 1]);
    assert!(batches.iter().all(|sent| sent.in_flight == 1));
    assert!(batches.is_sorted_by(|before, after| after.at - before.at >= 200 * MS));
    let peer = rig.sites.peer("a", "b").await?;
    assert_eq!((peer.hints.batch_size(), peer.batch_size, peer.window), (Some(3), 3, 1));

    rig.policy.hint(Some(0), None);
    rig.ship(11..34).await?;
    assert_eq!(rig.tap.take_sizes(), [3, 10, 10]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_pause_holds_the_whole_window(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_max_in_flight = 4).await?;
    sim.between(&rig.sites.cluster("a"), &rig.sites.cluster("b")).delay(50 * MS);
    rig.policy.hint(None, Some(2000));
    rig.ship(0..80).await?;
    let sent: Vec<_> = rig.tap.take_batches().iter().map(|sent| sent.at).collect();
    assert!(sent[3] - sent[0] < 100 * MS && sent[4] - sent[3] >= 2 * SECOND, "{sent:?}");
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_pause_longer_than_the_heartbeat_interval_does_not_starve_records(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    rig.policy.hint(None, Some(25_000));
    rig.ship(0..30).await
}

#[sim::test(seeds = 2)]
async fn a_reactivated_shipper_keeps_its_cursor_and_forgets_its_pace(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    rig.tap.on_batch(|n| if n == 0 { Fate::Fail } else { Fate::Deliver });
    rig.policy.hint(Some(2), None);
    rig.ship(0..2).await?;
    sim.advance(2 * SECOND).await;

    rig.tap.on_push(|_| Fate::Fail);
    rig.sites.cluster("a").deactivate_all().await;
    rig.sites.status("a").await?;
    sim.advance(SECOND).await;
    let peer = rig.sites.peer("a", "b").await?;
    assert_eq!((peer.hints, peer.batch_size, rig.cursor().await?), (Hints::NONE, 10, 2));

    rig.tap.open();
    rig.tap.take_sent();
    rig.ship(2..3).await?;
    assert_eq!(rig.tap.take_sizes(), [1], "nothing is sent again");
    Ok(())
}

#[sim::test(seeds = 4)]
async fn shipping_revives_by_itself_after_its_silo_dies(sim: Sim) -> Outcome {
    let tap = Tap::default();
    let sites = pair(&sim).silos(3).configure_with_link(tap.at("b")).start().await?;
    sites.converge(MINUTE).await?;
    // With no heartbeats from the peer, only the reminder can do it.
    tap.on_push(|_| Fate::Fail);
    let a = sites.cluster("a");
    a.kill(a.silo_of(grains::shipper(T, "b")).ok_or("the shipper is not active")?);
    sim.advance(30 * SECOND).await;
    sites.t("a").put("key", "value").await?;
    sim.advance(2 * MINUTE).await;
    assert!(sites.t("b").get("key").await?.is_some());
    Ok(())
}

#[sim::test(seeds = 2)]
async fn the_window_allows_its_limit_and_no_more(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_max_in_flight = 4).await?;
    rig.tap.on_batch(|_| Fate::DelayAck(500 * MS));
    load(&rig.sites.t("a"), 0..200).await?;
    sim.advance(250 * MS).await;
    assert_eq!(rig.sites.metric("a", "peer_ship_in_flight"), 4.0);
    assert_eq!(rig.sites.metric("b", "peer_ship_in_flight"), 0.0);
    assert_eq!(rig.sites.metric("a", "peer_lag"), 200.0);
    rig.sites.agree().await?;
    assert_eq!(rig.tap.take_batches().iter().map(|sent| sent.in_flight).max(), Some(4));
    assert_eq!(rig.sites.metric("a", "peer_ship_in_flight"), 0.0);
    assert_eq!(rig.sites.metric("a", "peer_lag"), 0.0);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn acks_are_taken_in_the_order_sent(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_max_in_flight = 3).await?;
    rig.tap.on_batch(|n| if n == 0 { Fate::DelayAck(900 * MS) } else { Fate::Deliver });
    load(&rig.sites.t("a"), 0..30).await?;
    sim.advance(500 * MS).await;
    assert_eq!((contents(&rig.sites.t("b")).await?.len(), rig.cursor().await?), (30, 0));
    sim.advance(500 * MS).await;
    assert_eq!(rig.cursor().await?, 30);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_failure_in_the_window_stops_the_cursor_and_the_rest_are_awaited(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_max_in_flight = 3).await?;
    rig.tap.on_batch(|n| match n {
        1 => Fate::Fail,
        2 => Fate::DelayAck(5 * SECOND),
        _ => Fate::Deliver,
    });
    load(&rig.sites.t("a"), 0..30).await?;
    sim.advance(4 * SECOND).await;
    assert_eq!(rig.cursor().await?, 10);
    assert_eq!(rig.tap.take_sizes(), [10, 10, 10]);

    assert_eq!(rig.sites.agree().await?.len(), 30);
    assert_eq!(rig.tap.take_sizes().iter().sum::<u64>(), 20, "it restarts at the cursor");
    Ok(())
}

#[sim::test(seeds = 8)]
async fn lost_repeated_and_reordered_batches_take_effect_once(sim: Sim) -> Outcome {
    let sites = linked(&sim, ["a", "b"], small(Mode::PnCounter)).options(|options| {
        (options.ship_batch_size, options.ship_max_in_flight) = (3, 8);
        options.peer_timeout = SECOND;
    });
    let sites = sites.start().await?;
    sim.between(&sites.cluster("a"), &sites.cluster("b")).lose(0.1).duplicate(0.3).reorder(0.3);
    sites.t("a").write(vec![Write::increment("n", 1); 200]).await?;
    sites.agree().await?;
    assert_eq!(sites.t("b").counter("n").await?, Some(200));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_batch_that_keeps_failing_shrinks_until_it_gets_through(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_batch_size = 64).await?;
    rig.tap.on_push(|push| if push.count > 10 { Fate::Fail } else { Fate::Deliver });
    rig.ship(0..64).await?;
    assert_eq!(rig.tap.take_sizes()[..6], [64, 32, 16, 8, 16, 8]);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn slow_acks_shrink_one_peers_batches_and_delay_no_other(sim: Sim) -> Outcome {
    let tap = Tap::default();
    tap.on_push(|push| if push.route.to == "b" { Fate::Delay(3 * SECOND) } else { Fate::Deliver });
    let sites = trio(&sim, small(Mode::Lww)).options(|options| {
        options.ship_batch_size = 16;
        options.relay_after = 10 * MINUTE;
    });
    let sites = sites.configure_with_link(tap.at("a")).start().await?;
    sites.converge(MINUTE).await?;
    load(&sites.t("a"), 0..100).await?;
    sim.advance(SECOND).await;
    assert_eq!(contents(&sites.t("c")).await?.len(), 100);
    sim.advance(20 * SECOND).await;
    assert_eq!(sites.peer("a", "b").await?.batch_size, 1);
    assert_eq!(sites.peer("a", "c").await?.batch_size, 16);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn an_outage_backs_off_and_ends_as_soon_as_the_peer_restarts(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    rig.sites.cluster("b").power_cut();
    load(&rig.sites.t("a"), 0..10).await?;
    sim.advance(5 * MINUTE).await;
    assert!((20..45).contains(&rig.tap.take_sent().len()));
    let peer = rig.sites.peer("a", "b").await?;
    assert!(matches!(peer.problem, Some(ReplicationError::Unavailable(_))));
    assert_eq!((peer.lag, peer.batch_size), (10, 5), "an outage costs one halving");

    rig.sites.cluster("b").restart_all().await?;
    rig.sites.status("b").await?;
    sim.advance(SECOND).await;
    assert_eq!(rig.cursor().await?, 10);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_transaction_may_span_batches_and_stays_invisible_until_its_end(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_batch_size = 1).await?;
    rig.tap.on_batch(|_| Fate::Delay(300 * MS));
    let mut transaction = rig.sites.t("a").begin();
    for n in 0..3 {
        transaction.prepare([Write::put(key(n), "x")]).await?;
    }
    transaction.commit().await?;
    let mut seen = Vec::new();
    for _ in 0..20 {
        seen.push(contents(&rig.sites.t("b")).await?.len());
        sim.advance(100 * MS).await;
    }
    seen.dedup();
    assert_eq!((seen, rig.tap.take_sizes()), (vec![0, 3], vec![1; 4]));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn the_histograms_record_each_acknowledged_batch(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.adaptive_batch_sizing_enabled = false).await?;
    rig.tap.on_batch(|n| if n == 0 { Fate::Fail } else { Fate::DelayAck(100 * MS) });
    rig.ship(0..25).await?;
    sim.advance(MINUTE).await;
    assert_eq!(rig.sites.metric("a", "ship_effective_batch_size_count"), 3.0);
    assert_eq!(rig.sites.metric("a", "ship_effective_batch_size_sum"), 30.0);
    assert_eq!(rig.sites.metric("a", "ship_ack_latency_count"), 3.0);
    assert!((300.0..310.0).contains(&rig.sites.metric("a", "ship_ack_latency_sum")));
    Ok(())
}

#[sim::test(seeds = 2)]
async fn sync_waits_for_every_peer_and_names_what_holds_it_up(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    rig.tap.on_batch(|_| Fate::Delay(SECOND));
    let started = Instant::now();
    load(&rig.sites.t("a"), 0..15).await?;
    rig.sites.replicator("a").sync(T).await?;
    assert!(started.elapsed() >= 2 * SECOND);
    assert_eq!(contents(&rig.sites.t("b")).await?.len(), 15);

    rig.tap.on_push(|_| Fate::Fail);
    load(&rig.sites.t("a"), 15..16).await?;
    let error = rig.sites.replicator("a").sync(T).await.unwrap_err();
    assert_eq!(error, ReplicationError::Unavailable("the test lost it".into()));
    Ok(())
}

#[sim::test(seeds = 4)]
async fn records_are_relayed_only_while_their_author_cannot_deliver_them(sim: Sim) -> Outcome {
    let tap = Tap::default();
    let sites = trio(&sim, small(Mode::Lww));
    let sites = sites.configure_with_link(tap.at("b")).start().await?;
    load(&sites.t("a"), 0..10).await?;
    sites.agree().await?;
    assert_eq!(tap.take_sizes(), [0; 0]);

    sites.cut(&sim, "a", "c");
    load(&sites.t("a"), 10..20).await?;
    sim.advance(3 * SECOND).await;
    assert_eq!(contents(&sites.t("c")).await?.len(), 20);
    assert_eq!(tap.take_sizes(), [10]);

    // A write that depends on a record that c lacks takes that record along.
    sim.advance(MINUTE).await;
    load(&sites.t("a"), 20..21).await?;
    sim.advance(50 * MS).await;
    load(&sites.t("b"), 21..22).await?;
    sim.advance(500 * MS).await;
    assert_eq!(contents(&sites.t("c")).await?.len(), 22);
    Ok(())
}

#[sim::test(seeds = 2)]
async fn the_log_is_kept_for_a_slow_peer_and_trimmed_once_it_has_caught_up(sim: Sim) -> Outcome {
    let rig = rig(&sim, |_| {}).await?;
    let a = rig.sites.t("a");
    rig.tap.on_push(|_| Fate::Fail);
    load(&a, 0..50).await?;
    rig.sites.cluster("a").deactivate_all().await;
    a.checkpoint().await?;
    assert!(a.stats().await?.floor.is_empty());

    rig.tap.open();
    rig.sites.agree().await?;
    assert_eq!(rig.sites.replicator("b").phase(T).await?, Phase::Idle);
    sim.advance(2 * SECOND).await;
    a.checkpoint().await?;
    let stats = a.stats().await?;
    assert_eq!(stats.floor, stats.vector);
    Ok(())
}

#[sim::test(seeds = 4)]
async fn once_one_direction_is_back_after_a_partition_so_is_the_other(sim: Sim) -> Outcome {
    let (sites, tap) = unshipped(pair(&sim)).await?;
    load(&sites.t("a"), 0..1).await?;
    load(&sites.t("b"), 1..2).await?;
    sim.advance(2 * MINUTE).await;
    tap.open();
    tap.take_sent();
    sim.until(MINUTE, async || !tap.take_sent().is_empty()).await?;
    sim.advance(200 * MS).await;
    for site in ["a", "b"] {
        assert_eq!(contents(&sites.t(site)).await?.len(), 2);
    }
    Ok(())
}

#[sim::test(seeds = 2)]
async fn a_stream_of_writes_lingers_but_a_backlog_and_a_sync_do_not(sim: Sim) -> Outcome {
    let rig = rig(&sim, |options| options.ship_linger = 5 * SECOND).await?;
    let a = rig.sites.t("a");
    for n in 0..26 {
        load(&a, n..n + 1).await?;
        sim.advance(50 * MS).await;
    }
    assert_eq!(rig.tap.take_sizes(), [1]);
    sim.advance(5 * SECOND).await;
    assert_eq!(rig.tap.take_sizes(), [10, 10, 5]);

    load(&a, 26..27).await?;
    tokio::time::timeout(SECOND, rig.sites.replicator("a").sync(T)).await??;
    Ok(())
}
