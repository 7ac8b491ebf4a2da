//! What cudarc's and candle's own tests do not check of cuBLAS and cuRAND.

use crate::support::*;

#[test]
fn a_vector_may_run_backwards_and_scalars_may_be_on_the_device() {
    reports_nothing(|| {
        let blas = made!(cublasCreate_v2());
        let [a, x, y, scalars] =
            [&[1f32, 2., 3., 4.][..], &[1., 10.], &[1., 7., 2.], &[2., -1.]].map(upload);
        cu!(cublasSetPointerMode_v2(blas, 1));
        cu!(cublasSgemv_v2(blas, 0, 2, 2, scalars, a, 2, x, -1, scalars + 4, y, 2));
        assert_eq!(download::<f32>(y, 3), [2. * 13. - 1., 7., 2. * 24. - 2.]);
    });
}

#[test]
fn a_grouped_product_follows_lists_in_device_memory() {
    reports_nothing(|| {
        let (values, c) = (upload(&[2f32, 3., 5.]), upload(&[0f32; 3]));
        let [a, c_list] = [values, c].map(|first| upload(&[first, first + 4, first + 8]));
        let (plain, ones, alpha, beta) = ([0u32; 2], [1i32; 2], [1f32, 10.], [0f32; 2]);
        let (blas, one, sizes) = (made!(cublasCreate_v2()), ones.as_ptr(), [1i32, 2]);
        cu!(cublasGemmGroupedBatchedEx(
            blas,
            plain.as_ptr(),
            plain.as_ptr(),
            one,
            one,
            one,
            alpha.as_ptr(),
            a,
            0,
            one,
            a,
            0,
            one,
            beta.as_ptr(),
            c_list,
            0,
            one,
            2,
            sizes.as_ptr(),
            68
        ));
        assert_eq!(download::<f32>(c, 3), [4., 90., 250.]);
    });
}

#[test]
fn a_product_that_leaves_its_matrix_faults() {
    reports(&["not allocated", "cublasSgemm_v2"], || {
        let [a, c] = [upload(&[1f32; 3]), upload(&[0f32; 4])];
        cu!(cublasSgemm_v2(
            made!(cublasCreate_v2()),
            0,
            0,
            2,
            2,
            2,
            &1f32,
            a,
            2,
            a,
            2,
            &0f32,
            c,
            2
        ));
        assert_eq!(status!(cuCtxSynchronize()), 700);
    });
}

#[test]
fn random_numbers_have_their_distribution_and_follow_the_seed_and_the_offset() {
    const LEN: usize = 10_000;
    reports_nothing(|| {
        let (generator, x) = (made!(curandCreateGenerator(100)), upload(&[0f64; LEN]));
        let uniform = |seed: u64, offset: u64| {
            cu!(curandSetPseudoRandomGeneratorSeed(generator, seed));
            cu!(curandSetGeneratorOffset(generator, offset));
            cu!(curandGenerateUniformDouble(generator, x, LEN));
            download::<f64>(x, LEN)
        };
        let assert_moments = |values: &[f64], mean: f64, variance: f64| {
            let moment =
                |power| values.iter().map(|it| (it - mean).powi(power)).sum::<f64>() / LEN as f64;
            assert!(
                moment(1).abs() < 0.04 * variance.sqrt()
                    && (moment(2) / variance - 1.).abs() < 0.06
            );
        };
        let first = uniform(1, 0);
        assert_moments(&first, 0.5, 1. / 12.);
        assert_eq!(uniform(1, 5)[..LEN - 5], first[5..]);
        assert!(uniform(2, 0).iter().all(|value| !first[..100].contains(value)));

        cu!(curandGenerateNormalDouble(generator, x, LEN, 3f64, 2f64));
        assert_moments(&download(x, LEN), 3., 4.);
        assert_eq!(status!(curandGenerateNormalDouble(generator, x, 3usize, 0f64, 1f64)), 105);
    });
}

#[test]
fn factors_that_cannot_matter_are_not_read_and_cublas_finds_a_context() {
    reports_nothing(|| {
        cu!(cuCtxSetCurrent(NULL));
        let (blas, c) = (made!(cublasCreate_v2()), upload(&[3f32]));
        cu!(cublasSgemm_v2(blas, 0, 0, 4, 0, 4, &1f32, NULL, 4, NULL, 4, &0f32, NULL, 4));
        cu!(cublasSgemm_v2(blas, 0, 0, 1, 1, 1, &0f32, NULL, 1, NULL, 1, &2f32, c, 1));
        assert_eq!(download::<f32>(c, 1), [6.]);
    });
}
