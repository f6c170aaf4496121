//! NCCL's topology file, which tells the PCI tree that a hypervisor hides.

use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};
use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};
use weft_core::{Report, Verdict};

/// Where NCCL looks when `NCCL_TOPO_FILE` is unset.
const DEFAULT_PATH: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";
/// Far more than the few thousand elements that NCCL takes.
const MAX_BYTES: u64 = 16 << 20;
/// Likewise. Each device keeps its own list of switches, so the bytes alone bound memory too loosely.
const MAX_DEVICES: usize = 1 << 14;
/// Far more switches than any host has above one function.
const MAX_DEPTH: usize = 64;

/// What lies above a PCI function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub numa_node: Option<u32>,
    /// Names the switches, from the CPU down.
    pub switches: Vec<String>,
}

/// The positions that a file gives, by bus id.
#[derive(Debug, Default)]
pub struct TopologyFile(BTreeMap<String, Position>);

/// An element that has been opened.
enum Open {
    System,
    /// A `cpu` or a `pci`, with the position of the `pci` elements in it.
    Parent(Position),
    /// NCCL skips what it does not expect, with all that is in it.
    Skipped,
}

impl TopologyFile {
    /// Reads the file that NCCL will. Like NCCL, it goes on without one that cannot be opened.
    pub fn load(named: Option<&Path>, report: &mut Report) -> Self {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        let subject = format!("topology file {}", path.display());
        match read(path).and_then(|text| Self::parse(&text)) {
            Ok(file) => {
                report.add(
                    Verdict::Note,
                    subject,
                    format!("it places {} PCI devices", file.0.len()),
                );
                return file;
            }
            Err(cause) if named.is_none() && cause.kind() == io::ErrorKind::NotFound => {}
            Err(cause) => report
                .add(Verdict::Warning, subject, format!("{cause}, so rails follow /sys alone"))
                .remedy("correct the file, or name another in NCCL_TOPO_FILE"),
        }
        Self::default()
    }

    /// NCCL's parser takes much that is not well-formed XML: any bytes in comments and values,
    /// repeated attributes, and several roots. So this one checks only that elements nest.
    pub fn parse(text: &[u8]) -> io::Result<Self> {
        let text = String::from_utf8_lossy(text);
        let mut reader = Reader::from_str(&text);
        let mut file = Self::default();
        let mut open = Vec::new();
        let mut has_system = false;
        loop {
            let event = reader.read_event().map_err(|cause| {
                let before = text.bytes().take(reader.error_position() as usize);
                let line = 1 + before.filter(|&byte| byte == b'\n').count();
                io::Error::other(format!("line {line}: {cause}"))
            })?;
            match event {
                _ if file.0.len() > MAX_DEVICES => {
                    return Err(io::Error::other(format!("it has over {MAX_DEVICES} PCI devices")));
                }
                Event::Start(_) if open.len() == MAX_DEPTH => {
                    return Err(io::Error::other(format!("it nests over {MAX_DEPTH} elements")));
                }
                Event::Start(element) => {
                    let opened = file.enter(open.last(), &element);
                    has_system |= matches!(opened, Open::System);
                    open.push(opened);
                }
                Event::Empty(element) => {
                    has_system |= matches!(file.enter(open.last(), &element), Open::System);
                }
                Event::End(_) => _ = open.pop(),
                Event::Eof if !open.is_empty() => {
                    return Err(io::Error::other("it ends within an element"));
                }
                Event::Eof if !has_system => return Err(io::Error::other("it has no <system>")),
                Event::Eof => return Ok(file),
                _ => {}
            }
        }
    }

    fn enter(&mut self, parent: Option<&Open>, element: &BytesStart<'_>) -> Open {
        match (parent, element.name().as_ref()) {
            (None, "system") => Open::System,
            (Some(Open::System), "cpu") => Open::Parent(Position {
                numa_node: attribute(element, "numaid").and_then(|node| node.parse().ok()),
                switches: Vec::new(),
            }),
            (Some(Open::Parent(position)), "pci") => {
                let Some(mut name) = attribute(element, "busid") else { return Open::Skipped };
                // Made-up switches may repeat an id, and are different switches all the same.
                if self.0.contains_key(&name) {
                    name = format!("{name} #{}", self.0.len());
                }
                self.0.insert(name.clone(), position.clone());
                let mut within = position.clone();
                within.switches.push(name);
                Open::Parent(within)
            }
            _ => Open::Skipped,
        }
    }

    pub fn position(&self, bus_id: &str) -> Option<&Position> {
        self.0.get(bus_id)
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Reading a pipe would block, or leave nothing for NCCL.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        return Err(io::Error::other(format!("it is not a file of up to {} MiB", MAX_BYTES >> 20)));
    }
    fs::read(path)
}

fn attribute(element: &BytesStart<'_>, name: &str) -> Option<String> {
    let mut attributes = element.html_attributes();
    let found = attributes.with_checks(false).flatten().find(|it| it.key.as_ref() == name)?;
    Some(found.value.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = r#"<system version="1">
  <cpu numaid="1">
    <pci busid="ffff:ff:01.0">
      <pci busid="0101:00:00.0" class="0x020700"/>
    </pci>
  </cpu>
</system>
"#;

    #[test]
    fn what_nccl_takes_reads_like_a_clean_file() {
        let before_cpu = |text: &str| CLEAN.replace("<cpu", &format!("{text}<cpu")).into_bytes();
        let in_nic = |text: &str| CLEAN.replace(" class=", &format!(" {text} class=")).into_bytes();
        for text in [
            CLEAN.into(),
            format!("\u{feff}<?xml version=\"1.0\"?>\n{CLEAN}").replace('\n', "\r\n").into_bytes(),
            CLEAN.replace('"', "'").into_bytes(),
            [b"<!-- \xa9 in Latin-1 -->", CLEAN.as_bytes()].concat(),
            format!("<notes/>{CLEAN}<notes></notes>").into_bytes(),
            before_cpu("<!------ socket 1 -- <pci> ------>"),
            before_cpu(r#"<old><cpu numaid="0"><pci busid="0101:00:00.0"/></cpu></old>"#),
            in_nic(r#"name="R&D <1>""#),
            in_nic(r#"busid="0102:00:00.0""#),
            CLEAN.replace("<pci busid", "<pci  spare x:y=\"1\" busid").into_bytes(),
        ] {
            let shown = String::from_utf8_lossy(&text);
            let file = TopologyFile::parse(&text).unwrap_or_else(|error| panic!("{shown}{error}"));
            let expected = Position { numa_node: Some(1), switches: vec!["ffff:ff:01.0".into()] };
            assert_eq!(file.position("0101:00:00.0"), Some(&expected), "{shown}");
        }
    }

    #[test]
    fn switches_that_repeat_an_id_stay_apart() {
        let switch = |nic| format!(r#"<pci busid="ffff:ff:01.0"><pci busid="{nic}"/></pci>"#);
        let text = format!("<system><cpu>{}{}</cpu></system>", switch("a"), switch("b"));
        let file = TopologyFile::parse(text.as_bytes()).unwrap();
        assert_ne!(file.position("a").unwrap(), file.position("b").unwrap());
    }

    #[test]
    fn a_broken_file_is_refused_with_its_fault() {
        for (text, fault) in [
            (CLEAN.replace("</pci>", "</nic>"), "line 5"),
            (CLEAN.replace("</system>", ""), "ends within an element"),
            (CLEAN.replace("system", "graphs"), "no <system>"),
            ("<pci>".repeat(100), "nests over 64"),
            (CLEAN.replace("</cpu>", &r#"<pci busid="a"/>"#.repeat(20_000)), "over 16384 PCI"),
        ] {
            let error = TopologyFile::parse(text.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }

    #[test]
    fn a_named_file_that_cannot_be_read_gets_a_warning() {
        for (path, cause) in [("/no/such.xml", "No such file"), ("/dev/zero", "not a file")] {
            let mut report = Report::default();
            TopologyFile::load(Some(Path::new(path)), &mut report);
            let [finding] = report.findings() else { panic!("{report:?}") };
            assert_eq!(finding.verdict, Verdict::Warning);
            weft_testing::assert_says(&finding.to_string(), &[path, cause, "NCCL_TOPO_FILE"]);
        }
    }
}
