use crate::sizing::prices::{Prices, read};

#[test]
fn a_table_means_the_same_however_it_was_saved() {
    let expected = Prices::from([("m5.large".into(), 0.096), ("p5.48xlarge".into(), 1098.32)]);
    for text in [
        "instance_type,usd_per_hour\nm5.large,0.096\np5.48xlarge,1098.32",
        "Machine,$/hr,Network Rate\nm5.large,0.096,10\np5.48xlarge,1098.32,3200",
        "m5.large,0.096\np5.48xlarge,1098.32\n",
        "\u{feff}Instance Type;Price\r\nm5.large;0,096 €\r\n;\r\np5.48xlarge;1.098,32 €\r\n",
        "sep=;\nm5.large;9,6E-02\np5.48xlarge;1\u{a0}098,32\n",
        "Prices, 2027\n\n,Type,Price,Monthly cost\n, M5.Large ,$0.096,70\n,p5.48xlarge,\"$1,098.32\",9\n,Total,1098.416\n",
        "Name\tAPI Name\tOn Demand\nLarge\tm5.large\t$0.096 hourly\nHuge\tp5.48xlarge\t$1098.32 hourly\n",
        "price,type\n0.096,m5.large\n0.096,m5.large\nprice,type\n1098.32,p5.48xlarge\n",
    ] {
        assert_eq!(read(text, None).unwrap().0, expected, "{text}");
    }
    let (prices, notes) =
        read("type,spot price,price\nm5.large,0.03,0.096\nc5.large,N/A,1", Some("Spot price")).unwrap();
    assert_eq!(prices, Prices::from([("m5.large".into(), 0.03)]));
    assert_eq!(notes, ["rows without the price of a type: c5.large (line 3)"]);
}

#[test]
fn a_bad_row_is_named() {
    for (rows, cause) in [
        ("m5.large,cheap", "line 2: the price of m5.large, \"cheap\", is not a number"),
        ("\r\n\r\nm5.large,0", "line 4: the price of m5.large, \"0\", is not a price above 0"),
        ("m5.large,-1", "is not a price above 0"),
        ("m5.large,NaN", "is not a price above 0"),
        ("m5.large,0,096", "line 2: it has 3 cells"),
        ("m5.large,\"1,234\"", "could be in thousands"),
        ("m5.large,0.1\nc5.large,\"0,085\"", "line 3: the price of c5.large, \"0,085\", has another decimal mark"),
        ("c5.large,1.234\nm5.large,\"0,096\"", "line 2: the price of c5.large, \"1.234\", could be in thousands"),
        ("c5.large,\"1,234\"\nm5.large,0.096", "line 2: the price of c5.large, \"1,234\", could be in thousands"),
        ("m5.large,$1\nc5.large,€1", "line 3: \"€1\" is not in $"),
        ("m5.large,1\nm5.large,2", "line 3: m5.large has another price in line 2"),
        (",1", "line 2: \"\" is not an instance type"),
        ("", "it has no prices"),
    ] {
        let error = read(&format!("type,price\n{rows}"), None).unwrap_err().to_string();
        assert!(error.contains(cause), "{rows}: {error}");
    }
    for (text, cause) in [
        ("type,spot price,price\nm5.large,1,2", "--price-column"),
        ("type,monthly price\nm5.large,70", "--price-column"),
        ("type,vcpus\nm5.large,2", "one of \"vcpus\""),
        ("machine,vcpus\nm5.large,2", "one of \"vcpus\""),
        ("type,USD/mo\nm5.large,70", "one of \"USD/mo\""),
        ("type,Storage cost\nm5.large,1", "one of \"Storage cost\""),
        ("type,Network Rate,Monthly cost\nm5.large,10,70", "one of \"Network Rate\", \"Monthly cost\""),
        ("m5.large,cheap\nc5.large,1", "line 1"),
        ("hello", "found no column"),
    ] {
        assert!(read(text, None).unwrap_err().to_string().contains(cause), "{text}");
    }
}
