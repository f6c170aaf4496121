//! `weft top` in a real terminal.

use super::{HOSTILE, Job, eventually, page_named, private};
use crate::support::{assert_says, clean, list, run, weft};
use tempfile::TempDir;
use weft_metrics::{Encoder, Flow, Page, Rail};

/// A tmux server of the test's own, with `weft top` in its one window.
struct Terminal(TempDir);

impl Terminal {
    fn open(columns: u16, lines: u16) -> Self {
        let terminal = Self(tempfile::tempdir().unwrap());
        let (columns, lines) = (columns.to_string(), lines.to_string());
        let script = r#""$0" top; echo "ended with $?"; stty -a | grep -o .icanon; sleep 600"#;
        let program = weft_testing::program();
        let command = ["sh", "-c", script, program.to_str().unwrap()];
        terminal
            .tmux(&[&["new-session", "-d", "-x", &columns, "-y", &lines], &command[..]].concat());
        terminal
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        let mut tmux = clean("tmux");
        tmux.args(["-u", "-f", "/dev/null", "-S"]).arg(self.0.path().join("socket"));
        run(tmux.args(arguments)).exits(0).stdout
    }

    /// Repeats `meanwhile` until one line has all of `words`, and returns the screen.
    #[track_caller]
    fn await_line(&self, words: &[&str], mut meanwhile: impl FnMut()) -> String {
        let look = || {
            meanwhile();
            self.tmux(&["capture-pane", "-p"])
        };
        let has_words = |line: &str| words.iter().all(|word| line.contains(word));
        eventually(look, |screen| screen.lines().any(has_words))
    }
}

#[test]
fn top_follows_a_job_through_a_failover_and_a_hang() {
    private(|| {
        let terminal = Terminal::open(80, 24);
        terminal.await_line(&["no process here is using Weft"], || {});
        let job = Job::new();
        let mut traffic = job.traffic();
        let mut work = || traffic.deliver(4).unwrap();
        terminal.await_line(&["tcp", "MB/s", "running"], &mut work);
        terminal.await_line(&["rail1", "1/1", "up"], &mut work);
        job.hosts[0].sh("ip link set rail0 down");
        terminal.await_line(&["rail0", "0/1", "down"], &mut work);
        job.hosts[0].sh("ip link set rail0 up");
        terminal.await_line(&["rail0", "1/1", "MB/s", "up"], &mut work);

        let next = traffic.sink.done + 1;
        traffic.step_receiver(next).unwrap();
        terminal.await_line(&[&format!("receive #{next} "), "1.05 MB", "peer's send"], || {});
        job.hosts[0].sh("ip link set rail0 down; ip link set rail1 down");
        terminal.await_line(&["receive", "a working path"], || {});
    });
}

#[test]
fn top_and_the_metrics_name_what_ails_a_rail() {
    private(|| {
        let terminal = Terminal::open(100, 24);
        let job = Job::new();
        // One that is dead from the start has never had a link to count.
        job.hosts[1].set_deaf("rail1", true);
        let mut traffic = job.traffic();
        let mut work = || traffic.deliver(4).unwrap();
        terminal.await_line(&["rail1", "0/1", "down"], &mut work);
        job.hosts[1].filter_input("small", "iifname rail1 meta length > 1000 drop");
        job.hosts[1].set_deaf("rail1", false);
        terminal.await_line(&["rail1", "0/1", "mtu"], &mut work);
        let metrics = run(&mut weft("metrics")).exits(0).stdout;
        let is_marked =
            |line: &str| line.starts_with("weft_rail_links_mtu") && line.ends_with(r#""rail1"} 1"#);
        assert!(metrics.lines().any(is_marked), "{metrics}");
    });
}

#[test]
fn compression_and_corrupt_frames_show_once_there_are_any() {
    private(|| {
        let (terminal, mut page) = (Terminal::open(80, 24), Page::default());
        let mut publish = |rail: Rail| {
            let mut encoder = Encoder::default();
            encoder.begin(Some(7), "tcp");
            encoder.peer("peer:1", &[Flow::default(); 2], [("eth0", &rail)].into_iter());
            page.publish(encoder.finish()).unwrap();
        };
        let plain = Rail { sent_bytes: 1000, links_up: 1, ..Rail::default() };
        publish(plain);
        let screen = terminal.await_line(&["eth0", "1/1", "up"], || {});
        assert!(!screen.contains("RATIO") && !screen.contains("CORRUPT"), "{screen}");

        publish(Rail {
            bytes_before_compression: 900,
            bytes_after_compression: 300,
            corrupt_frames: 17,
            ..plain
        });
        let screen = terminal.await_line(&["eth0", "2.50x", " 17 ", "up"], || {});
        assert_says(&screen, &["RATIO", "CORRUPT"]);
        let rail = &super::engines()[0]["peers"][0]["rails"][0];
        let metrics = run(&mut weft("metrics")).exits(0).stdout;
        for (name, count) in [
            ("bytes_before_compression", 900),
            ("bytes_after_compression", 300),
            ("corrupt_frames", 17),
        ] {
            assert_eq!(rail[name], count);
            let (start, end) = (format!("weft_rail_{name}_total{{"), format!("}} {count}"));
            let is_it = |line: &str| line.starts_with(&start) && line.ends_with(&end);
            assert!(metrics.lines().any(is_it), "{metrics}");
        }
    });
}

#[test]
fn names_stay_text_at_any_size_and_the_terminal_is_put_back() {
    private(|| {
        let _pages: Vec<_> = (0..30).map(|_| page_named(HOSTILE)).collect();
        for key in ["q", "C-c"] {
            let terminal = Terminal::open(200, 24);
            terminal.await_line(&[r#"a"b\n\n} 1\u{1b}[2J\u{202e}"#], || {});
            terminal.tmux(&["send-keys", "Down", "Down"]);
            terminal.await_line(&["Rails 3-", "of 30"], || {});
            terminal.tmux(&["resize-window", "-x", "5", "-y", "2"]);
            terminal.await_line(&["q qui"], || {});
            terminal.tmux(&["resize-window", "-x", "80", "-y", "24"]);
            terminal.await_line(&["q quits; the arrows"], || {});
            terminal.tmux(&["send-keys", key]);
            let screen = terminal.await_line(&["icanon"], || {});
            assert_says(&screen, &["ended with 0"]);
            assert!(!screen.contains("-icanon") && !screen.contains("Rails"), "{screen}");
        }
    });
}

#[test]
fn with_no_terminal_top_points_to_json() {
    private(|| {
        assert_says(&run(&mut weft("top")).exits(2).stderr, &["needs a terminal", "top --json"]);
        let nobody = run(&mut weft("top --json")).exits(0);
        assert!(list(&nobody.json()["engines"]).is_empty());
        assert_says(&nobody.stderr, &["no process here is using Weft"]);
        let _page = page_named("tcp");
        assert_eq!(run(&mut weft("top --json")).exits(0).json()["engines"][0]["rank"], 7);
    });
}
