//! What an 8-byte message costs in the shipped library, counted by callgrind.

use crate::output_of;
use crate::stand_in::{Host, driver};
use std::collections::BTreeMap;
use std::fs;

const MESSAGES: u64 = 20_000;
/// The messages in flight, and the most instructions for the `irecv`, the `isend` and the two
/// `test`s of each. They guard against regressions, with room for another compiler.
type Budgets = [(u64, u64); 2];
const EAGER_BUDGETS: Budgets = [(1, 1400), (8, 1270)];
const PUT_BUDGETS: Budgets = [(1, 4500), (8, 3700)];

/// The instructions that each function ran itself, by its file and name.
fn own_costs(profile: &str) -> BTreeMap<(&str, &str), u64> {
    let (mut costs, mut lines, mut place) = (BTreeMap::new(), profile.lines(), ("", ""));
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("ob", file)) => place.0 = file,
            Some(("fn", function)) => place.1 = function,
            // The line after it holds the callee's cost.
            Some(("calls", _)) => _ = lines.next(),
            None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                let cost = line.split(' ').nth(1).map_or(0, |cost| cost.parse().unwrap());
                *costs.entry(place).or_default() += cost;
            }
            _ => {}
        }
    }
    costs
}

#[test]
fn a_small_message_stays_within_its_budget_and_allocates_nothing() {
    check_budgets(&Host::with_one_card(), "in a note", EAGER_BUDGETS);
}

/// Every message takes this path on a port that can reach the GPU.
#[test]
fn a_put_stays_within_its_budget_and_allocates_nothing() {
    check_budgets(&Host::with_one_card().gpu(), "as a put", PUT_BUDGETS);
}

fn check_budgets(host: &Host, path: &str, budgets: Budgets) {
    for (depth, budget) in budgets {
        let instructions = instructions_per_message(host, depth);
        println!("{instructions} instructions for 8 bytes {path}, with {depth} in flight");
        // Far fewer would mean that the other path was measured.
        assert!((budget / 2..=budget).contains(&instructions));
    }
}

fn instructions_per_message(host: &Host, depth: u64) -> u64 {
    let profile = host.folder.join("profile");
    let mut valgrind = host.command("valgrind");
    valgrind
        .args(["-q", "--tool=callgrind", "--toggle-collect=measured", "--fair-sched=yes"])
        .arg("--toggle-collect=work_for_the_card*")
        .args(["--compress-strings=no", "--compress-pos=no"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .args([driver(), weft_testing::library(), "cost".into()])
        .env("MESSAGES", MESSAGES.to_string())
        .env("STAND_IN_SYNCHRONOUS", "1")
        .env("STAND_IN_GPU", "dmabuf")
        .env("DEPTH", depth.to_string())
        .env("WEFT_VERBS_PATIENCE", "60s");
    output_of(&mut valgrind);

    let profile = fs::read_to_string(profile).unwrap();
    let mut costs = own_costs(&profile);
    costs.retain(|(file, _), cost| {
        *cost > 0 && !file.ends_with("/driver") && !file.contains("libibverbs")
    });
    let allocators = ["malloc", "calloc", "realloc", "memalign"];
    let allocates = |function: &str| allocators.iter().any(|name| function.contains(name));
    assert!(!costs.keys().any(|(_, function)| allocates(function)), "{costs:#?}");
    costs.values().sum::<u64>() / MESSAGES
}
