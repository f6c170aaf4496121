//! Rails that work badly, beside a sound one. Each must be named once, cost the job no more than
//! one stall, and be used again when it heals.

use super::Outcome;
use crate::job::{Connection, EVENTUALLY, Job, MIXED, RECEIVER, SENDER, promised};
use crate::network::{Fault, Network, Verdict};
use crate::subject::{Kind, Subject};
use std::time::Duration;
use weft_testing::assert_says;

cases! {
    lossy_first_rail: |subject| named(subject, Sickness::Lossy, 0, MIXED),
    lossy_second_rail: |subject| named(subject, Sickness::Lossy, 1, MIXED),
    slow_first_rail: |subject| named(subject, Sickness::Slow, 0, MIXED),
    slow_second_rail: |subject| named(subject, Sickness::Slow, 1, MIXED),
    short_mtu_on_the_first_rail: |subject| named(subject, Sickness::Mtu, 0, MIXED),
    slow_rail_under_small_messages: |subject| named(subject, Sickness::Slow, 0, SMALL),
    lossy_rail_under_small_messages: |subject| named(subject, Sickness::Lossy, 0, SMALL),
    slow_rail_from_the_start: |subject| from_the_start(subject, Sickness::Slow),
    short_mtu_from_the_start: |subject| from_the_start(subject, Sickness::Mtu),
    rail_that_never_worked: |subject| from_the_start(subject, Sickness::Dead),
    slow_rail_that_dies: slow_rail_that_dies,
    rail_that_flaps: rail_that_flaps,
    rails_that_die_together: rails_that_die_together,
    rails_that_die_in_turn: rails_that_die_in_turn,
    both_rails_lossy: both_rails_lossy,
    equally_lossy_rails_both_carry: equally_lossy_rails_both_carry,
}

const SMALL: &[usize] = &[8 << 10];
/// Twice what is promised, since many cases share the machine.
const STALL: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, PartialEq)]
enum Sickness {
    Lossy,
    Slow,
    Mtu,
    Dead,
}

impl Sickness {
    fn check_runnable(self, subject: &Subject) -> Outcome {
        match (self, subject.kind) {
            (_, Kind::Tcp) => Ok(()),
            (Self::Slow | Self::Dead, Kind::RustTemplate) => Ok(()),
            (Self::Slow | Self::Dead, Kind::Verbs) if subject.has_software_nic() => Ok(()),
            _ => Err("the engine judges every fabric alike, and only TCP counts lost packets"),
        }
    }

    /// Returns the word that the log has for it.
    fn begin(self, network: &mut Network, rail: usize) -> &'static str {
        match self {
            Self::Lossy => network.begin(RECEIVER, rail, Fault::RandomLoss(20)),
            Self::Slow => (0..2).for_each(|side| network.begin(side, rail, Fault::SlowPort)),
            Self::Mtu => network.begin(RECEIVER, rail, Fault::ShortMtu),
            Self::Dead => network.begin(RECEIVER, rail, Fault::Firewall(Verdict::Drop)),
        }
        ["lossy", "slow", "mtu", "down"][self as usize]
    }
}

/// Keeps checking that messages flow until the sender's log has a line about `rail` with `words`.
#[track_caller]
fn await_line(job: &mut Job, connection: Connection, rail: usize, words: &str) -> String {
    let path = format!("the path from rail{rail} ");
    let mut found = None;
    job.wait(EVENTUALLY, words, |job| {
        job.await_flow(connection, promised(STALL));
        let log = job.ranks[SENDER].log();
        found = log.lines().find(|it| it.contains(&path) && it.contains(words)).map(String::from);
        found.is_some()
    });
    found.unwrap()
}

fn expect_cure(mut job: Job, connection: Connection, rail: usize, symptom: &str) {
    let marked = format!("is marked {symptom}");
    let warning = await_line(&mut job, connection, rail, &marked);
    assert_says(&warning, &[&format!("goes on over rail{}", 1 - rail)]);
    // Probes are all that it is given now, so nothing can stall on it or be said of it.
    let sent = |job: &Job| [rail, 1 - rail].map(|rail| job.network.sent_bytes(SENDER, rail));
    let before = sent(&job);
    (0..3).for_each(|_| job.await_flow(connection, promised(STALL)));
    job.run_for(2.0);
    let [sick, sound] = [0, 1].map(|at| sent(&job)[at] - before[at]);
    assert!(
        sick <= sound / 2 || job.network.sites[SENDER].cards.is_some(),
        "{sick} beside {sound}"
    );
    assert_eq!(job.ranks[SENDER].log().matches(&marked).count(), 1);

    job.network.heal();
    await_line(&mut job, connection, rail, "is in use again");
    job.heal_and_watch(connection);
}

fn named(subject: &Subject, sickness: Sickness, rail: usize, sizes: &[usize]) -> Outcome {
    sickness.check_runnable(subject)?;
    if sizes == SMALL && subject.name != "tcp" {
        return Err("small messages take one socket, with workers or without");
    }
    let mut job = Job::new(subject, 2);
    let connection = job.connect(SENDER, sizes);
    job.run_for(0.5);
    let symptom = sickness.begin(&mut job.network, rail);
    expect_cure(job, connection, rail, symptom);
    Ok(())
}

fn from_the_start(subject: &Subject, sickness: Sickness) -> Outcome {
    sickness.check_runnable(subject)?;
    let mut network = Network::new(subject, 2);
    let symptom = sickness.begin(&mut network, 1);
    let mut job = Job::on(subject, network, &[]);
    let connection = job.connect(SENDER, MIXED);
    expect_cure(job, connection, 1, symptom);
    Ok(())
}

fn slow_rail_that_dies(subject: &Subject) -> Outcome {
    Sickness::Lossy.check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    Sickness::Slow.begin(&mut job.network, 1);
    await_line(&mut job, connection, 1, "is marked slow");
    let symptom = Sickness::Dead.begin(&mut job.network, 1);
    await_line(&mut job, connection, 1, "it takes no more calls");
    expect_cure(job, connection, 1, symptom);
    Ok(())
}

/// One recovery follows all the losses, and must name each.
fn rails_that_die_together(subject: &Subject) -> Outcome {
    Sickness::Lossy.check_runnable(subject)?;
    let mut job = Job::new(subject, 3);
    let connection = job.start_traffic();
    job.wait(EVENTUALLY, "every rail to carry", |job| {
        (0..3).all(|rail| job.network.sent_bytes(SENDER, rail) > 1 << 20)
    });
    job.network.drop_flows(RECEIVER, "input", "meta l4proto tcp");
    job.wait(EVENTUALLY, "three losses", |job| {
        let log = job.ranks[SENDER].log();
        (0..3).all(|rail| log.contains(&format!("lost the path from rail{rail} ")))
    });
    job.network.heal();
    for rail in 0..3 {
        await_line(&mut job, connection, rail, "no data was lost");
    }
    job.heal_and_watch(connection);
    Ok(())
}

/// The second loss comes while warnings of the first are still held back.
fn rails_that_die_in_turn(subject: &Subject) -> Outcome {
    Sickness::Lossy.check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    for rail in 0..2 {
        job.network.heal();
        job.network.begin(RECEIVER, rail, Fault::CablePulled);
        job.wait(EVENTUALLY, "a warning", |job| {
            let says =
                |line: &str| line.contains("WARN") && line.contains(&format!("from rail{rail}"));
            job.ranks[SENDER].log().lines().any(says)
        });
    }
    job.heal_and_watch(connection);
    let logs = [SENDER, RECEIVER].map(|rank| job.ranks[rank].log()).concat();
    for line in logs.lines().filter(|line| line.contains("lost the path from rail1")) {
        assert_says(line, &["at 10.77.1."]);
    }
    Ok(())
}

fn rail_that_flaps(subject: &Subject) -> Outcome {
    Sickness::Lossy.check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    let mut sent_while_up = Vec::new();
    for _ in 0..4 {
        job.network.begin(RECEIVER, 0, Fault::CablePulled);
        job.await_flow(connection, promised(STALL));
        job.run_for(1.0);
        let before = job.network.sent_bytes(SENDER, 0);
        job.network.heal();
        job.run_for(1.2);
        sent_while_up.push(job.network.sent_bytes(SENDER, 0) - before);
    }
    // It is never up for as long as its hold-down, and a second of the job's data would be 7 MB.
    assert!(sent_while_up.iter().all(|&bytes| bytes < 2 << 20), "{sent_while_up:?}");
    job.heal_and_watch(connection);
    Ok(())
}

/// With nowhere better to go, work must not be moved from rail to rail for ever.
fn both_rails_lossy(subject: &Subject) -> Outcome {
    Sickness::Lossy.check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    let connection = job.start_traffic();
    (0..2).for_each(|rail| job.network.begin(RECEIVER, rail, Fault::RandomLoss(10)));
    (0..3).for_each(|_| job.await_flow(connection, EVENTUALLY));
    job.heal_and_watch(connection);
    Ok(())
}

fn equally_lossy_rails_both_carry(subject: &Subject) -> Outcome {
    Sickness::Lossy.check_runnable(subject)?;
    let mut job = Job::new(subject, 2);
    // A veth passes dozens of packets on as one, and a handful of such losses is seldom shared equally.
    job.network.sites[SENDER].host.sh("for n in 0 1; do ip link set rail$n gso_max_segs 1; done");
    let connection = job.start_traffic();
    (0..2).for_each(|rail| job.network.begin(RECEIVER, rail, Fault::RandomLoss(1)));
    job.run_for(5.0);
    let sent = |job: &Job| [0, 1].map(|rail| job.network.sent_bytes(SENDER, rail));
    let before = sent(&job);
    job.run_for(8.0);
    let [first, second] = [0, 1].map(|rail| sent(&job)[rail] - before[rail]);
    assert!(first < 4 * second && second < 4 * first, "{first} beside {second}");
    assert!(!job.ranks[SENDER].log().contains("is marked"));
    job.heal_and_watch(connection);
    Ok(())
}
