//! Other people's kernels give the results of plain Rust, and no fault.

#[path = "../common/packages.rs"]
mod packages;

use std::fs;
use std::path::Path;

use gpu_futures::{ArgumentList, Buffer, Element, Error, LaunchConfig, Module, Result, bf16, f16};
use packages::{CANDLE_KERNELS, DFDX, MISTRALRS_PAGED_ATTN, MISTRALRS_QUANT, Package, cu_files};

use crate::support::{assert_near, emulator, enter, random, run, shape, times_transposed, zeros};

async fn load(package: &Package, file: impl AsRef<Path>) -> Result<Module> {
    let (folder, file) = (package.fetch(), package.fetch().join(file));
    let builder = Module::builder().cuda(fs::read_to_string(&file).unwrap());
    let builder = package.options.iter().fold(builder, |builder, it| builder.option(*it));
    let builder = package
        .include_dirs
        .iter()
        .fold(builder, |builder, it| builder.include_dir(folder.join(it)));
    builder.include_dir(file.parent().unwrap()).load(&emulator()).await
}

#[tokio::test]
#[ignore = "it downloads a package"]
async fn candle_s_bitonic_sort() -> Result<()> {
    let (module, _guard) = (load(&CANDLE_KERNELS, "src/sort.cu").await?, enter(&emulator()));
    let (values, mut order) = (random(3 * 300), Buffer::<u32>::zeros(3 * 300)?);
    let config = LaunchConfig::new([1, 3, 1], [512, 1, 1]).shared_bytes(512 * 4);
    run!(
        module,
        "asort_asc_f32",
        config,
        &Buffer::from_slice(&values).await?,
        &mut order,
        300,
        512
    )?;
    for (row, found) in values.chunks(300).zip(order.to_vec().await?.chunks(300)) {
        let mut expected = Vec::from_iter(0..300);
        expected.sort_by(|&a, &b| row[a as usize].total_cmp(&row[b as usize]));
        assert_eq!(found, expected);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "it downloads a package"]
async fn candle_s_reductions() -> Result<()> {
    const COLUMNS: usize = 1500;
    let (module, _guard) = (load(&CANDLE_KERNELS, "src/reduce.cu").await?, enter(&emulator()));
    let (values, gains) = (random(4 * COLUMNS), random(COLUMNS));
    let (x, mut y) = (Buffer::from_slice(&values).await?, Buffer::<f32>::zeros(values.len())?);
    let by_row =
        |f: &dyn Fn(&[f32]) -> Vec<f32>| Vec::from_iter(values.chunks(COLUMNS).flat_map(f));
    let sum = |row: &[f32], f: &dyn Fn(f32) -> f32| row.iter().map(|&it| f(it)).sum::<f32>();

    let info = Buffer::from_slice(&[4, COLUMNS as u64, COLUMNS as u64, 1]).await?;
    run!(module, "fast_sum_f32", shape(4, 1024), values.len(), COLUMNS, 2usize, &info, &x, &mut y)?;
    assert_near(&y.view(..4)?.to_vec().await?, &by_row(&|row| vec![sum(row, &|it| it)]), 1e-3);

    let (gain, no_bias) = (Buffer::from_slice(&gains).await?, None::<&Buffer<f32>>);
    run!(
        module,
        "layernorm_f32",
        shape(4, 1024),
        &x,
        &mut y,
        &gain,
        no_bias,
        COLUMNS as i32,
        1024,
        1e-5f32
    )?;
    let normalized = by_row(&|row| {
        let mean = sum(row, &|it| it) / COLUMNS as f32;
        let deviation = (sum(row, &|it| (it - mean).powi(2)) / COLUMNS as f32 + 1e-5).sqrt();
        row.iter().zip(&gains).map(|(it, gain)| (it - mean) / deviation * gain).collect()
    });
    assert_near(&y.to_vec().await?, &normalized, 1e-4);

    let softmax = by_row(&|row| {
        let total = sum(row, &f32::exp);
        row.iter().map(|it| it.exp() / total).collect()
    });
    let config = LaunchConfig::new([4, 1, 1], [1, 32, 1]);
    run!(module, "softmax_f32", config, &x, &mut y, COLUMNS as i32)?;
    assert_near(&y.to_vec().await?, &softmax, 1e-8);
    let x = Buffer::from_vec(values.iter().map(|&it| bf16::from_f32(it)).collect()).await?;
    let mut y = Buffer::<bf16>::zeros(values.len())?;
    run!(module, "softmax_bf16", config, &x, &mut y, COLUMNS as i32)?;
    assert_near(&Vec::from_iter(y.to_vec().await?.into_iter().map(f32::from)), &softmax, 1e-4);
    Ok(())
}

/// These come from llama.cpp.
#[tokio::test]
#[ignore = "it downloads a package"]
async fn candle_s_quantized_products() -> Result<()> {
    const ROWS: usize = 70;
    const INNER: usize = 512;
    const COLUMNS: usize = 3;
    let (module, _guard) = (load(&CANDLE_KERNELS, "src/quantized.cu").await?, enter(&emulator()));
    let weights = Vec::from_iter(random(ROWS * INNER).iter().map(|it| (it * 60.0) as i8));
    let (scale, inputs) = (f16::from_f32(1.0 / 64.0), random(COLUMNS * INNER));
    let block = |it: &[i8]| [&scale.to_le_bytes(), bytemuck::cast_slice::<_, u8>(it)].concat();
    let x = Buffer::from_vec(weights.chunks(32).flat_map(block).collect()).await?;

    let (mut y, inner) = (Buffer::<u8>::zeros(COLUMNS * INNER / 32 * 36)?, INNER as i32);
    let config = LaunchConfig::new([2, COLUMNS as u32, 1], [256, 1, 1]);
    run!(
        module,
        "quantize_q8_1",
        config,
        &Buffer::from_slice(&inputs).await?,
        &mut y,
        inner,
        inner
    )?;
    let dot = |row: &[i8], column: &[f32]| {
        row.iter().zip(column).map(|(&a, b)| f32::from(a) * b).sum::<f32>()
    };
    let products = inputs
        .chunks(INNER)
        .flat_map(|column| weights.chunks(INNER).map(move |row| dot(row, column) / 64.0));
    let (expected, rows) = (Vec::from_iter(products), ROWS as i32);

    // Each input is rounded to 8 bits, and the products are about 30.
    let mut out = Buffer::<f32>::zeros(COLUMNS * ROWS)?;
    let config = LaunchConfig::new([ROWS as u32 / 2, 1, 1], [32, 4, 1]);
    run!(
        module,
        "mul_mat_vec_q8_0_q8_1_cuda3",
        config,
        &x,
        &y,
        &mut out,
        inner,
        rows,
        inner,
        rows
    )?;
    assert_near(&out.to_vec().await?, &expected, 0.5);
    out.fill(0.0)?;
    let config = LaunchConfig::new([2, 1, 1], [32, 4, 1]);
    run!(
        module,
        "mul_mat_q8_0",
        config,
        &x,
        &y,
        &mut out,
        inner,
        rows,
        COLUMNS as i32,
        inner,
        rows
    )?;
    assert_near(&out.to_vec().await?, &expected, 0.5);
    Ok(())
}

/// Its threads exit before its barriers, of which they pass different numbers.
#[tokio::test]
#[ignore = "it downloads a package"]
async fn dfdx_s_sum() -> Result<()> {
    let module = load(&DFDX, "src/tensor_ops/sum_to/sum_to.cu").await?;
    let (_guard, values) = (enter(&emulator()), random(16 * 24));
    let (x, mut sums) = (Buffer::from_slice(&values).await?, Buffer::<f32>::zeros(16)?);
    let info = Buffer::from_slice(&[16u64, 24, 24, 1]).await?;
    run!(
        module,
        "sum_to_fwd_f32",
        shape(1, 512),
        values.len(),
        2usize,
        1f32,
        24usize,
        &info,
        &x,
        &mut sums
    )?;
    assert_near(
        &sums.to_vec().await?,
        &Vec::from_iter(values.chunks(24).map(|it| it.iter().sum())),
        1e-4,
    );
    Ok(())
}

/// Runs both of the file's kernels for one type, on weights of four bits with a scale for each 32.
async fn mxfp4_products<T: Element + Into<f32>>(
    module: &Module,
    ty: &str,
    narrow: fn(f32) -> T,
) -> Result<()> {
    const CODES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    // The results are below 64, where rounding to `bf16` moves a number by up to this much.
    const TOLERANCE: f32 = 0.125;
    let (tokens, outputs, inner, experts) = (70, 72, 64, 2);
    let codes =
        Vec::from_iter(random(experts * outputs * inner).iter().map(|it| (it * 4.0 + 8.0) as u8));
    let scales = Vec::from_iter((0..codes.len() / 32).map(|at| 123 + at as u8 % 3));
    let weight = |(at, &code): (usize, &u8)| {
        let sign = if code < 8 { 1.0 } else { -1.0 };
        sign * CODES[usize::from(code % 8)] * 2f32.powi(i32::from(scales[at / 32]) - 127)
    };
    let weights = Vec::from_iter(codes.iter().enumerate().map(weight));
    let inputs = Vec::from_iter(random(tokens * inner).into_iter().map(narrow));
    let widen = |values: &[T]| Vec::from_iter(values.iter().map(|&it| it.into()));
    let expert = |weights| times_transposed(&widen(&inputs), weights, inner);
    let products = Vec::from_iter(weights.chunks(outputs * inner).map(expert));

    let (x, scales) = (Buffer::from_slice(&inputs).await?, Buffer::from_slice(&scales).await?);
    let packed = Buffer::from_vec(codes.chunks(2).map(|it| it[0] | it[1] << 4).collect()).await?;
    let (no_bias, mut out) = (None::<&Buffer<T>>, Buffer::<T>::zeros(tokens * outputs)?);
    let [m, n, k] = [tokens, outputs, inner].map(|it| it as i32);
    let config = LaunchConfig::new([2, 2, 1], [256, 1, 1]).shared_bytes(25 << 10);
    let name = format!("mxfp4_wmma::mxfp4_matmul_wmma_kernel<{ty}>");
    run!(module, &name, config, &x, &packed, &scales, no_bias, &mut out, m, n, k, false)?;
    assert_near(&widen(&out.to_vec().await?), &products[0], TOLERANCE);

    let expert_of = |token: usize| usize::from(token.is_multiple_of(3));
    let chosen = Buffer::from_vec((0..tokens).map(|it| expert_of(it) as u32).collect()).await?;
    let mut args = ArgumentList::new();
    args.push(&x).push(&packed).push(&scales).push(no_bias).push(&chosen).push(&mut out);
    args.push(m).push(1).push(experts as i32).push(n).push(k).push(false).push(false);
    let kernel = module.kernel(&format!("mxfp4_wmma::mxfp4_moe_grouped_gemm_wmma_kernel<{ty}>"))?;
    // SAFETY: the emulator checks all that a launch promises.
    unsafe { kernel.launch(config, args) }?.await?;
    let expected = (0..tokens * outputs).map(|at| products[expert_of(at / outputs)][at]);
    assert_near(&widen(&out.to_vec().await?), &Vec::from_iter(expected), TOLERANCE);
    Ok(())
}

#[tokio::test]
#[ignore = "it downloads a package"]
async fn mistralrs_s_tensor_core_products() -> Result<()> {
    let module = load(&MISTRALRS_QUANT, "kernels/mxfp4/mxfp4_gemm_wmma.cu").await?;
    let _guard = enter(&emulator());
    mxfp4_products(&module, "__half", f16::from_f32).await?;
    mxfp4_products(&module, "__nv_bfloat16", bf16::from_f32).await
}

#[tokio::test]
#[ignore = "it needs NVIDIA's headers, and they take long to compile"]
async fn nvidia_s_block_algorithms() -> Result<()> {
    const LEN: usize = 437;
    let module = Module::builder().cuda(include_str!("cub.cu")).load(&emulator()).await?;
    let _guard = enter(&emulator());
    let values = Vec::from_iter(random(512).iter().map(|it| (it * 1000.0) as i32));
    let input = Buffer::from_slice(&values).await?;
    let result = async |name, n: usize, len| {
        let mut out = zeros(len);
        run!(module, name, shape(1, 128), &input, &mut out, n as i32)?;
        out.to_vec().await
    };
    let mut sorted = values[..LEN].to_vec();
    sorted.sort();
    let sums = Vec::from_iter((1..=LEN).map(|end| values[..end].iter().sum::<i32>()));
    for (name, expected) in [
        ("radix_sort", &sorted),
        ("merge_sort", &sorted),
        ("raking_scan", &sums),
        ("warp_scan", &sums),
    ] {
        assert_eq!(&result(name, LEN, LEN).await?, expected, "{name}");
    }
    for n in [1, 33, 77, 128] {
        assert_eq!(result("partial_sums", n, 2).await?, [sums[n - 1]; 2]);
    }
    let bins = (0..32).map(|bin| values.iter().filter(|&it| it & 15 == bin % 16).count() as i32);
    assert_eq!(result("histograms", 0, 32).await?, Vec::from_iter(bins));
    let in_groups = |at: usize| {
        let odd = values[at / 32 * 32..=at].iter().filter(|&it| it & 1 == 1).sum::<i32>();
        (values[at] & 1) * (odd + values[at / 64 * 64..][..64].iter().max().unwrap())
    };
    assert_eq!(result("groups", 0, 128).await?, Vec::from_iter((0..128).map(in_groups)));
    Ok(())
}

/// `docs/emulator.md` has the counts.
#[tokio::test]
#[ignore = "it downloads packages, and takes minutes"]
async fn every_kernel_loads() -> Result<()> {
    for package in [CANDLE_KERNELS, DFDX, MISTRALRS_QUANT, MISTRALRS_PAGED_ATTN] {
        let mut loaded = 0;
        for file in cu_files(&package.fetch()) {
            let module = match load(&package, &file).await {
                Err(Error::Compile { log, .. }) if log.contains("host-only") => continue,
                other => other?,
            };
            let listing = module.kernel("?").unwrap_err().to_string();
            let Some((_, names)) = listing.split_once("The entry points are: ") else { continue };
            for name in names.split(". ").next().unwrap().split("; ") {
                module.kernel(name).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
                loaded += 1;
            }
        }
        println!("{}: {loaded} kernels load", package.name);
        assert!(loaded > 0);
    }
    Ok(())
}
