//! A receiver's disk slows down and recovers, and its sender follows, on virtual time.
//!
//! `cargo run --example flow_control [FILE]` draws what happens as an SVG.

use std::{cell::RefCell, error::Error, time::Duration};

use grainery::{
    replication::{PeerStatus, sim::Sites},
    sim::{self, Sim},
    tree::{TreeOptions, WalState},
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TICK: Duration = Duration::from_millis(200);
const WRITES_PER_TICK: usize = 200;
/// What the receiver's disk is doing, for how many seconds, and how long each write takes it.
const STAGES: [(&str, u32, Duration); 4] = [
    ("healthy", 8, Duration::ZERO),
    ("400 ms a write", 12, Duration::from_millis(400)),
    ("2.5 s a write", 16, Duration::from_millis(2500)),
    ("restored", 14, Duration::ZERO),
];

struct Sample {
    seconds: f64,
    sender: PeerStatus,
    receiver: WalState,
}

async fn story(sim: &Sim) -> Result<Vec<Sample>> {
    let sites = Sites::builder(sim, ["a", "b"]).tree("t", TreeOptions::default());
    let sites = sites.options(|options| {
        (options.ship_batch_size, options.ship_max_in_flight) = (256, 8);
    });
    let sites = sites.start().await?;
    sim.between(&sites.cluster("a"), &sites.cluster("b")).round_trip(Duration::from_millis(100));
    sites.converge(Duration::from_secs(60)).await?;

    let (start, mut samples, mut keys) = (sim.elapsed(), Vec::new(), 0_u32..);
    let mut ticks = tokio::time::interval(TICK);
    for (stage, seconds, latency) in STAGES {
        sites.cluster("b").disk().heal();
        sites.cluster("b").disk().slow(latency);
        for _ in 0..Duration::from_secs(seconds.into()).div_duration_f64(TICK) as u32 {
            ticks.tick().await;
            samples.push(Sample {
                seconds: (sim.elapsed() - start).as_secs_f64(),
                sender: sites.replicator("a").status("t").await?.peers.remove(0),
                receiver: sites.tree("b", "t").replica().wal_state().await?,
            });
            let writes = keys.by_ref().take(WRITES_PER_TICK).map(|n| (n.to_be_bytes(), "value"));
            sites.tree("a", "t").put_many(writes).await?;
        }
        let Sample { sender, receiver, .. } = &samples[samples.len() - 1];
        let PeerStatus { batch_size, window, lag, .. } = sender;
        println!("{stage:>14}: {receiver:?}, batches of {batch_size}, window {window}, lag {lag}");
    }
    assert!(samples.iter().all(|sample| sample.sender.problem.is_none()), "a push failed");
    sites.converge(Duration::from_secs(10)).await?;
    Ok(samples)
}

const LEFT: f64 = 80.0;
const TOP: f64 = 60.0;
const PIXELS_PER_SECOND: f64 = 13.0;
const PANEL_HEIGHT: f64 = 70.0;
const PANEL_PITCH: f64 = 110.0;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x='{x}' y='{y}' text-anchor='{anchor}'>{words}</text>\n")
}

/// One stepped line under its title. `marks` label values on its axis, and the last is the top.
fn panel(row: u8, title: &str, marks: &[(f64, String)], points: &[(f64, f64)]) -> String {
    let (top, most) = (TOP + f64::from(row) * PANEL_PITCH, marks[marks.len() - 1].0);
    let y = |value: f64| (top + PANEL_HEIGHT * (1.0 - value / most)).round();
    let x = |seconds: f64| (LEFT + seconds * PIXELS_PER_SECOND).round();
    let mut svg = format!("<g font-weight='bold'>{}</g>\n", text(LEFT, top - 12.0, "start", title));
    let right = x(points[points.len() - 1].0);
    for (value, label) in marks {
        svg += &format!("<path d='M{LEFT} {}H{right}' stroke='#ccc'/>\n", y(*value));
        svg += &text(LEFT - 8.0, y(*value) + 4.0, "end", label);
    }
    let steps: String =
        points.iter().map(|&(at, value)| format!("H{}V{}", x(at), y(value))).collect();
    let start = y(points[0].1);
    svg + &format!(
        "<path d='M{LEFT} {start}{steps}' fill='none' stroke='#1f5fa8' stroke-width='2'/>\n"
    )
}

fn draw(samples: &[Sample]) -> String {
    let bottom = TOP + 3.0 * PANEL_PITCH + PANEL_HEIGHT;
    let (mut body, mut from) = (text(LEFT - 8.0, 20.0, "end", "Disk:"), 0);
    for (stage, seconds, latency) in STAGES {
        let [x, width] = [from, seconds].map(|seconds| f64::from(seconds) * PIXELS_PER_SECOND);
        let (x, shade) = (LEFT + x, latency.as_secs_f64().sqrt() / 8.0);
        body += &format!(
            "<rect x='{x}' width='{width}' height='{bottom}' fill='#e8710a' opacity='{shade:.2}'/>\n"
        );
        body += &text(x + width / 2.0, 20.0, "middle", stage);
        body += &text(x, bottom + 20.0, "middle", &format!("{from} s"));
        from += seconds;
    }
    let series = |value: fn(&Sample) -> f64| -> Vec<_> {
        samples.iter().map(|sample| (sample.seconds, value(sample))).collect()
    };
    let states = [WalState::Healthy, WalState::Throttled, WalState::Saturated];
    let states = states.map(|state| (f64::from(state as u8), format!("{state:?}")));
    body += &panel(0, "Receiver's WAL", &states, &series(|at| f64::from(at.receiver as u8)));
    let counts = [
        ("Batch size, in records", series(|at| at.sender.batch_size as f64)),
        ("Window, in batches", series(|at| at.sender.window as f64)),
        ("Lag, in records", series(|at| at.sender.lag as f64)),
    ];
    for (row, (title, points)) in (1..).zip(counts) {
        let most = points.iter().map(|point| point.1).fold(1.0, f64::max);
        body += &panel(row, title, &[0.0, most].map(|mark| (mark, mark.to_string())), &points);
    }
    let (width, height) = (LEFT + f64::from(from) * PIXELS_PER_SECOND + 20.0, bottom + 32.0);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}

#[sim::test(seeds = 1)]
async fn the_sender_follows_the_receiver_down_and_back(sim: Sim) -> Result<()> {
    let samples = story(&sim).await?;
    let mut paces: Vec<_> = samples.iter().map(|at| (at.receiver, at.sender.window)).collect();
    paces.dedup();
    assert!(paces.contains(&(WalState::Throttled, 1)) && paces.contains(&(WalState::Saturated, 1)));
    assert_eq!(paces.last(), Some(&(WalState::Healthy, 8)));
    Ok(())
}

fn main() -> Result<()> {
    let samples = RefCell::default();
    sim::run(1, async |sim| story(&sim).await.map(|told| drop(samples.replace(told)))).outcome?;
    let file = std::env::args().nth(1).unwrap_or("flow-control.svg".into());
    std::fs::write(&file, draw(&samples.take()))?;
    println!("The chart is in {file}.");
    Ok(())
}
