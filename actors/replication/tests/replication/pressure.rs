//! Flow control from end to end: a real log on a slow disk, behind a slow link.

use std::num::NonZeroU64;

use grainery_tree::GateOptions;

use crate::support::*;

const SATURATED_BYTES: usize = 16 << 10;
const SATURATED: Hints = Hints { suggested_batch_size: Some(1), pause_for_ms: Some(500) };
const THROTTLED: Hints = Hints { suggested_batch_size: Some(32), pause_for_ms: Some(50) };

/// Site a sends up to 8 batches of 64 records to site b, which is 100 ms away and has a small gate.
async fn start(
    sim: &Sim,
    sites: impl FnOnce(SitesBuilder) -> SitesBuilder,
) -> Outcome<(Sites, Tap)> {
    let (throttled_bytes, saturated_bytes) = (SATURATED_BYTES - 1, SATURATED_BYTES);
    let gate = GateOptions { throttled_bytes, saturated_bytes, ..GateOptions::default() };
    let tap = Tap::default();
    let builder = linked(sim, ["a", "b"], TreeOptions::default())
        .trees(move |site, trees| match site {
            "b" => trees.tree(T, TreeOptions { gate: gate.clone(), ..TreeOptions::default() }),
            _ => trees,
        })
        .options(|options| (options.ship_batch_size, options.ship_max_in_flight) = (64, 8))
        .configure_with_link(tap.at("a"));
    let sites = sites(builder).start().await?;
    sim.between(&sites.cluster("a"), &sites.cluster("b")).round_trip(100 * MS);
    sites.converge(MINUTE).await?;
    tap.take_answers();
    Ok((sites, tap))
}

/// Writes steadily while site b's disk gets slow, and then too slow. Returns how many pushes its
/// gate turned away, and the most bytes that it held.
async fn overload(sim: &Sim, sites: &Sites, tap: &Tap) -> Outcome<(usize, usize)> {
    let mut most = 0;
    for n in 0..200 {
        sites.cluster("b").disk().slow(if n < 10 { 300 * MS } else { 3 * SECOND });
        sites.t("a").put(key(n), [0; SATURATED_BYTES / 2]).await?;
        sim.advance(200 * MS).await;
        most = most.max(sites.t("b").stats().await?.queued_bytes);
    }
    let failures: Vec<_> = tap.take_answers().into_iter().filter_map(Result::err).collect();
    assert!(failures.iter().all(|error| *error == ReplicationError::Saturated), "{failures:?}");
    sites.cluster("b").disk().heal();
    assert_eq!(sites.agree().await?.len(), 200, "nothing is lost either way");
    Ok((failures.len(), most))
}

#[sim::test(seeds = 1)]
async fn with_the_default_policy_no_push_fails_and_memory_stays_bounded(sim: Sim) -> Outcome {
    let (sites, tap) = start(&sim, |sites| sites).await?;
    let (failures, most) = overload(&sim, &sites, &tap).await?;
    assert!(failures == 0 && most < 2 * SATURATED_BYTES, "{failures} failures, {most} bytes");
    Ok(())
}

#[sim::test(seeds = 1)]
async fn with_the_no_op_policy_pushes_hit_the_gate(sim: Sim) -> Outcome {
    let blind = |sites: SitesBuilder| sites.configure(|_, site| site.flow_policy(NoOpPolicy));
    let (sites, tap) = start(&sim, blind).await?;
    let (failures, most) = overload(&sim, &sites, &tap).await?;
    assert!(failures > 0 && most > 4 * SATURATED_BYTES, "{failures} failures, {most} bytes");
    Ok(())
}

/// The hints in force once site b has committed a push this slowly.
async fn hints_after(sites: &Sites, latency: Duration) -> Outcome<Hints> {
    sites.cluster("b").disk().slow(latency);
    sites.t("a").put("key", "value").await?;
    sites.replicator("a").sync(T).await?;
    Ok(sites.peer("a", "b").await?.hints)
}

#[sim::test(seeds = 1)]
async fn hints_follow_the_receivers_log_with_hysteresis(sim: Sim) -> Outcome {
    let (sites, _) = start(&sim, |sites| sites).await?;
    let steps = [
        (200, Hints::NONE),
        (300, THROTTLED),
        (200, THROTTLED),
        (2100, SATURATED),
        (1500, SATURATED),
        (900, THROTTLED),
        (100, Hints::NONE),
    ];
    for (latency, hints) in steps {
        assert_eq!(hints_after(&sites, latency * MS).await?, hints, "at {latency} ms");
    }
    Ok(())
}

#[sim::test(seeds = 1)]
async fn hints_work_on_an_aliased_tree_and_are_tuned_by_its_name(sim: Sim) -> Outcome {
    let tune = |options: &mut ReplicationOptions| options.saturation.saturated_pause_ms = 900;
    let (sites, _) =
        start(&sim, |sites| sites.configure(move |_, site| site.enrol_with(T, tune))).await?;
    sites.t("b").set_alias(Some("physical")).await?;
    let hints = hints_after(&sites, 3 * SECOND).await?;
    assert_eq!(hints, Hints { pause_for_ms: Some(900), ..SATURATED });
    assert_eq!(keys_of(&sites.tree("b", "physical")).await?, ["key"]);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn after_an_hour_of_saturation_the_sender_returns_to_full_size(sim: Sim) -> Outcome {
    let (sites, tap) = start(&sim, |sites| sites).await?;
    hints_after(&sites, 10 * SECOND).await?;
    for minute in 0..60 {
        load(&sites.t("a"), 30 * minute..30 * (minute + 1)).await?;
        sim.advance(MINUTE).await;
        let peer = sites.peer("a", "b").await?;
        assert_eq!((peer.batch_size, peer.window, peer.hints), (1, 1, SATURATED));
    }
    assert!(tap.take_answers().iter().all(Result::is_ok));

    sites.cluster("b").disk().heal();
    sites.converge(MINUTE).await?;
    let peer = sites.peer("a", "b").await?;
    assert_eq!((peer.batch_size, peer.window, peer.hints), (64, 8, Hints::NONE));
    assert_eq!(sites.agree().await?.len(), 1801);
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_window_of_eight_ships_six_times_as_much_as_a_window_of_one(sim: Sim) -> Outcome {
    let sites = linked(&sim, ["a", "b"], TreeOptions::default())
        .options(|options| options.ship_batch_size = 10)
        .configure(|_, site| site.enrol_with("wide", |options| options.ship_max_in_flight = 8));
    let sites = sites.start().await?;
    sim.between(&sites.cluster("a"), &sites.cluster("b")).round_trip(100 * MS);
    sites.converge(MINUTE).await?;
    let mut shipped = Vec::new();
    for tree in [T, "wide"] {
        load(&sites.tree("a", tree), 0..2000).await?;
        sim.advance(2 * SECOND).await;
        shipped.push(contents(&sites.tree("b", tree)).await?.len());
    }
    assert!(shipped[0] > 100 && shipped[1] >= 6 * shipped[0], "{shipped:?}");
    Ok(())
}

/// The least time between two chunks of a bootstrap, once those fetched ahead have been staged.
async fn chunk_gap(sites: &Sites, tap: &Tap) -> Outcome<Duration> {
    sites.seed("b", "a").await?;
    assert_eq!(contents(&sites.t("b")).await?.len(), contents(&sites.t("a")).await?.len());
    let times = &tap.chunk_times()[12..];
    Ok(times.windows(2).map(|pair| pair[1] - pair[0]).min().ok_or("too few chunks")?)
}

#[sim::test(seeds = 1)]
async fn a_bootstrap_obeys_the_receivers_policy(sim: Sim) -> Outcome {
    let policy = ScriptedPolicy::default();
    policy.hint(Some(1), Some(700));
    let (sites, tap) = unshipped(pair(&sim).configure(policy.at("b"))).await?;
    load(&sites.t("a"), 0..500).await?;
    assert!(chunk_gap(&sites, &tap).await? >= 650 * MS);
    assert!(policy.take_asked().iter().all(|asked| asked.origin == "a" && asked.entry_count > 0));
    Ok(())
}

#[sim::test(seeds = 1)]
async fn a_bootstrap_gives_way_to_the_writers_of_a_struggling_site(sim: Sim) -> Outcome {
    for struggling in ["a", "b"] {
        let [a, b] = ["a", "b"].map(|site| format!("{site} while {struggling}"));
        let sites = linked(&sim, [&a, &b], small(Mode::Lww))
            .options(|options| options.saturation.throttled_pause_ms = 2000);
        let (sites, tap) = unshipped(sites).await?;
        load(&sites.t(&a), 0..500).await?;
        let site = if struggling == "a" { &a } else { &b };
        sites.cluster(site).disk().of_kind("tree.wal").slow(300 * MS);
        let writer = async {
            loop {
                sites.t(site).put("own", "x").await.unwrap();
            }
        };
        tokio::select! {
            biased;
            () = writer => {}
            seeded = sites.seed(&b, &a) => drop(seeded?),
        }
        let times = tap.chunk_times();
        assert!(
            times[12..].is_sorted_by(|before, after| *after - *before >= SECOND),
            "{struggling}"
        );
    }
    Ok(())
}

#[sim::test(seeds = 2)]
async fn either_side_can_limit_a_bootstraps_bandwidth(sim: Sim) -> Outcome {
    let limited = ["a", "b"][sim.seed() as usize % 2];
    let sites = pair(&sim).configure(move |site, builder| {
        let limit = NonZeroU64::new(1000).filter(|_| site == limited);
        builder.options(|options| options.bootstrap_bytes_per_second = limit)
    });
    let (sites, _) = unshipped(sites).await?;
    load(&sites.t("a"), 0..500).await?;
    let started = sim.elapsed();
    let bytes = sites.seed("b", "a").await?.progress.bytes;
    let rate = bytes as f64 / (sim.elapsed() - started).as_secs_f64();
    assert!((400.0..1000.0).contains(&rate), "{rate} bytes of rows a second");
    Ok(())
}
