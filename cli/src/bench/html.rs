//! The report as one HTML file. Names appear only in the HTML, escaped, and never in the plots.

use super::render::{self, KEY};
use super::results::{Report, Row};
use crate::exit::{Failure, Result};
use crate::text::{self, markup};
use plotters::prelude::*;
use std::error::Error;

/// Told apart with any kind of colour blindness.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(70, 70, 70),
];

const STYLE: &str = "\
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; margin: 2em auto; max-width: 1180px; padding: 0 1em }
ul { list-style: none; padding: 0; overflow-wrap: anywhere }
li span { display: inline-block; width: 1.6em; height: .35em; margin-right: .6em; vertical-align: middle }
.plots { display: flex; flex-wrap: wrap; gap: 1.5em }
figure { margin: 0 } figcaption { font-weight: 600 } svg { max-width: 100%; height: auto }
.table { overflow-x: auto; margin-top: 2em }
table { font-size: 13px; border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: .15em .6em; text-align: right } thead { border-bottom: 1px solid #888 }
tbody tr:nth-child(even) { background: #f3f5f7 }";

struct Plot {
    caption: &'static str,
    unit: &'static str,
    figure: fn(&Row) -> Option<f64>,
    logarithmic: bool,
}

const PLOTS: [Plot; 4] = [
    Plot {
        caption: "Median latency",
        unit: "µs",
        figure: |row| row.latency_p50_us,
        logarithmic: true,
    },
    Plot {
        caption: "99th percentile latency",
        unit: "µs",
        figure: |row| row.latency_p99_us,
        logarithmic: true,
    },
    Plot {
        caption: "One-way bandwidth",
        unit: "GB/s",
        figure: |row| row.one_way_gb_per_s,
        logarithmic: false,
    },
    Plot {
        caption: "Two-way bandwidth",
        unit: "GB/s",
        figure: |row| row.two_way_gb_per_s,
        logarithmic: false,
    },
];

pub fn page(report: &Report) -> Result<String> {
    let mut legend = String::new();
    for (subject, RGBColor(red, green, blue)) in report.subjects.iter().zip(COLOURS.iter().cycle())
    {
        let (label, about) = (markup(&subject.identity.label), markup(&render::introduce(subject)));
        let key = format!("<span style=\"background: rgb({red},{green},{blue})\"></span>");
        legend += &format!("<li>{key}<b>{label}</b>: {about}</li>\n");
    }
    let mut plots = String::new();
    for plot in
        PLOTS.iter().filter(|plot| report.results.iter().any(|row| (plot.figure)(row).is_some()))
    {
        let svg =
            draw(report, plot).map_err(|cause| Failure::failed(format!("cannot plot: {cause}")))?;
        plots += &format!("<figure><figcaption>{}</figcaption>\n{svg}</figure>\n", plot.caption);
    }
    let rows = |rows: &[Vec<String>], tag: &str| -> String {
        let cell = |cell: &String| format!("<{tag}>{}</{tag}>", markup(cell));
        rows.iter()
            .map(|row| format!("<tr>{}</tr>\n", row.iter().map(cell).collect::<String>()))
            .collect()
    };
    let cells = render::cells(report);
    let (head, body) = (rows(&cells[..2], "th"), rows(&cells[2..], "td"));
    let method = markup(&render::method(report));
    Ok(format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>weft bench</title>\n<style>\n{STYLE}\n</style>\n\
         <h1>weft bench</h1>\n<p>{method}</p>\n<ul>\n{legend}</ul>\n\
         <div class=\"plots\">\n{plots}</div>\n\
         <div class=\"table\"><table>\n<thead>\n{head}</thead>\n<tbody>\n{body}</tbody>\n</table></div>\n\
         <p>{KEY}</p>\n</html>\n"
    ))
}

fn draw(report: &Report, plot: &Plot) -> Result<String, Box<dyn Error>> {
    let figures = || report.results.iter().filter_map(plot.figure);
    let most = figures().fold(1e-3, f64::max);
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (570, 340)).into_drawing_area();
        if plot.logarithmic {
            let least = figures().fold(most, f64::min).max(1e-3);
            let decade = |exponent: f64| 10f64.powf(exponent);
            let range = decade(least.log10().floor())..decade(most.log10().floor() + 1.0);
            draw_on(&area, range.log_scale(), report, plot)?;
        } else {
            draw_on(&area, 0.0..most * 1.08, report, plot)?;
        }
        area.present()?;
    }
    Ok(svg)
}

/// The sizes of a sweep rise by one factor, so their positions in it make a logarithmic axis.
fn draw_on<Y>(
    area: &DrawingArea<SVGBackend<'_>, plotters::coord::Shift>,
    y_range: Y,
    report: &Report,
    plot: &Plot,
) -> Result<(), Box<dyn Error>>
where
    Y: plotters::coord::ranged1d::AsRangedCoord<Value = f64>,
    Y::CoordDescType: plotters::coord::ranged1d::ValueFormatter<f64>,
{
    let sizes = &report.plan.sizes;
    let mut chart = ChartBuilder::on(area)
        .margin(10)
        .margin_right(30)
        .x_label_area_size(42)
        .y_label_area_size(62)
        .build_cartesian_2d(0..(sizes.len() - 1).max(1), y_range)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(RGBColor(225, 228, 232))
        .label_style(("sans-serif", 15))
        .x_labels(8)
        .y_labels(7)
        .x_desc("message size")
        .y_desc(plot.unit)
        .x_label_formatter(&|&position| {
            sizes.get(position).copied().map(text::size).unwrap_or_default()
        })
        .y_label_formatter(&|value| ((value * 1e6).round() / 1e6).to_string())
        .draw()?;
    for (subject, colour) in report.subjects.iter().zip(COLOURS.iter().cycle()) {
        let rows = report.results.iter().filter(|row| row.subject == subject.identity.label);
        let points =
            rows.enumerate().filter_map(|(position, row)| Some((position, (plot.figure)(row)?)));
        chart
            .draw_series(LineSeries::new(points, colour.filled().stroke_width(2)).point_size(3))?;
    }
    Ok(())
}
