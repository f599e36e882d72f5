#pragma once

#include <cstdint>
#include <string_view>

#include "secateur/core/config.hpp"

// What transformers 5.27 does with packed weights, by `model_type`. tests/peers/test_families.py
// checks it against the loader.

namespace SECATEUR_NAMESPACE::detail {

enum class family_trait : std::uint8_t {
  /// It loads with "dequantize", alone or as a part of a family that does.
  loads,
  /// It loads by name too. The word is the prefix of its base model; none means its own name.
  loads_by_name,
  never_loads,
  /// The words are globs of modules that the loader splits, joins, or renames by their ".weight".
  keeps_dense,
  /// Globs of modules whose weight is read before the first call, or is kept in float32.
  keeps_dense_by_name,
  /// Pairs of words: a part of a name in the file, and what the model calls it.
  renames,
  /// The loader joins dense tensors in the way that it stacks experts.
  joins_tensors,
  /// It has buffers called "weight", so it must go by name.
  has_weight_buffers,
  /// In the dtypes that the words name it keeps some weights in float32, so it must go by name.
  keeps_float32,
};

/// Both lists are separated by spaces.
struct family_fact {
  family_trait trait;
  std::string_view words;
  std::string_view families;
};

// clang-format off
inline constexpr family_fact family_facts[] = {
    {family_trait::loads, "",
     "aimv2 aimv2_text_model aimv2_vision_model align align_text_model align_vision_model altclip "
     "altclip_text_model altclip_vision_model aria audioflamingo3 audioflamingo3_encoder "
     "autoformer aya_vision bailing_hybrid bart beit bigbird_pegasus bit blenderbot "
     "blenderbot-small blip blip_text_model blip_vision_model blt blt_global_transformer "
     "blt_local_decoder blt_local_encoder blt_patcher bros canary canary_decoder chameleon "
     "chameleon_vqgan chinese_clip chinese_clip_text_model chinese_clip_vision_model chmv2 clap "
     "clap_audio_model clap_text_model clip clip_text_model clip_vision_model clipseg "
     "clipseg_text_model clipseg_vision_model clvp clvp_decoder clvp_encoder cohere2_vision "
     "cohere_asr cohere_asr_v2 cohere_asr_v2_alignment_head cohere_asr_v2_decoder "
     "cohere_asr_v2_encoder cohere_compass_vision colmodernvbert colpali colqwen2 "
     "cosmos3_edge_vision cosmos3_omni csm csm_depth_decoder_model cvt d_fine dac data2vec-audio "
     "decision_transformer deepseek_v4 deepseek_vl deepseek_vl_hybrid deimv2 dia dia_decoder "
     "dia_encoder dinov3_convnext dinov3_vit dory dpr edgetam edgetam_mask_decoder "
     "edgetam_prompt_encoder edgetam_video edgetam_video_mask_decoder "
     "edgetam_video_prompt_encoder edgetam_vision_model efficientnet embedding_gemma2 "
     "embedding_gemma2_text emu3 emu3_text_model emu3_vqgan encoder-decoder ergo evolla exaone "
     "exaone4_5 exaone4_5_vision falcon fastspeech2_conformer flava flava_image_codebook "
     "flava_image_model flava_multimodal_model flava_text_model florence2 florence_vision fsmt "
     "fun_asr_nano_encoder fuyu gemma3 gemma3n_audio gemma3n_text gemma4 gemma4_audio "
     "gemma4_unified gemma4_unified_assistant gemma4_vision git git_vision_model glm46v glm4v "
     "glm4v_text glm4v_vision glm5_next glm5_next_text glm5_next_vision glm_image glm_image_text "
     "glm_image_vision glm_image_vqmodel glm_ocr glm_ocr_text glm_ocr_vision glmasr "
     "glmasr_encoder glmga got_ocr2 got_ocr2_vision gpt-sw3 gpt2 gpt_bigcode gpt_neox "
     "granite_docling granite_docling_text granite_docling_vision granite_speech "
     "granite_speech5_ctc granite_speech5_encoder granite_speech_encoder granite_speech_plus "
     "granite_speech_plus_encoder grounding-dino groupvit groupvit_text_model "
     "groupvit_vision_model gte hgnet_v2 hiera higgs_audio_v2 hunyuan_vl hunyuan_vl_text "
     "hunyuan_vl_vision hy_v4 hy_v4_vl_vision hyperclovax_vision_v2 ibert idefics idefics2 "
     "idefics2_perceiver idefics2_vision idefics3 idefics3_vision idefics_perciever "
     "idefics_vision ijepa imagegpt informer inkling2_vision instructblip instructblip_qformer "
     "instructblip_vision_model instructblipvideo instructblipvideo_qformer "
     "instructblipvideo_vision_model internvl internvl_vision janus janus_vision_model "
     "janus_vqgan jina_embeddings_v3 kimi_k25 kimi_k25_vision kosmos-2 kosmos-2.5 "
     "kosmos_2_5_text_model kosmos_2_5_vision_model kosmos_2_text_model kosmos_2_vision_model "
     "kyutai_speech_to_text laguna lasr_ctc lasr_encoder led lfm2_vl lfm3 lfm3_vl lfm3_vl_vision "
     "lightglue lighton_ocr liquid_codec liquid_codec_decoder liquid_codec_encoder llava "
     "llava_next llava_next_video llava_onevision llava_onevision1_5 llava_onevision1_5_vision "
     "longt5 lw_detr lw_detr_vit m2m_100 mamba mamba2 marian mask2former maskformer mbart "
     "metaclip_2 metaclip_2_text_model metaclip_2_vision_model mgp-str mimi mimi_decoder "
     "mimi_encoder minicpm_ocr minicpm_ocr_vision minicpmv4_6 minicpmv4_6_vision minicpmv4_7 "
     "minicpmv4_7_vision minimax_m3_vl minimax_m3_vl_vision mistral3 mistral_large4 "
     "mistral_large4_text mlcd mlcd_vision_model mllama mllama_text_model mllama_vision_model "
     "mm-grounding-dino mobilenet_v1 mobilenet_v2 mobilevitv2 modernbert modernbert-decoder "
     "modernvbert moonshine moshi moshi_depth moss_transcribe_diarize "
     "moss_transcribe_diarize_audio mt5 muse_glimmer muse_glimmer_assistant muse_glimmer_text "
     "muse_glimmer_vision muse_spark muse_spark_audio muse_spark_vision musicflamingo mvp "
     "nanochat nemotron3_5_asr nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_audio "
     "nemotron3_5_transcribe_word_timestamp nemotron3_diarization nemotron3_diarization_audio "
     "nemotron_asr_streaming nemotron_asr_streaming_encoder nemotron_h_omni neomme nllb-moe "
     "nomic_bert omniasr omniasr_audio omniasr_ctc oneformer openai-gpt ovis2 ovis2_5_vision "
     "ovis2_vision owlv2 owlv2_text_model owlv2_vision_model owlvit owlvit_text_model "
     "owlvit_vision_model paddleocr_vl paddleocr_vl_text paddleocr_vl_vision paligemma "
     "parakeet_ctc parakeet_encoder parakeet_rnnt parakeet_tdt pe_audio pe_audio_encoder pegasus "
     "pegasus_x phi4_multimodal phi4_multimodal_audio phi4_multimodal_vision pi0 pi05 pix2struct "
     "pix2struct_text_model pix2struct_vision_model pixio pixtral plbart "
     "pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder "
     "pocket_tts_audio_tokenizer_encoder poolformer pop2piano pp_chart2table "
     "pp_chart2table_vision pp_doclayout_v2 pp_doclayout_v3 pp_doclayout_v4 pp_formulanet "
     "pp_formulanet_text pp_formulanet_vision pp_lcnet pp_lcnet_v3 pp_lcnet_v4 "
     "pp_ocrv5_mobile_det pp_ocrv5_mobile_rec pp_ocrv5_server_rec pp_ocrv6_small_det "
     "pp_ocrv6_small_rec pp_ocrv6_tiny_rec prophetnet pvt pvt_v2 qianfan_ocr_vision "
     "qwen2_5_omni_audio_encoder qwen2_5_omni_text qwen2_5_omni_thinker "
     "qwen2_5_omni_vision_encoder qwen2_5_vl qwen2_5_vl_text qwen2_5_vl_vision qwen2_audio "
     "qwen2_audio_encoder qwen2_vl qwen2_vl_text qwen2_vl_vision qwen3_5 qwen3_5_moe "
     "qwen3_5_moe_vision qwen3_5_vision qwen3_asr qwen3_asr_encoder qwen3_omni_moe_audio_encoder "
     "qwen3_omni_moe_text qwen3_omni_moe_thinker qwen3_omni_moe_vision_encoder qwen3_vl "
     "qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_moe_vision qwen3_vl_text qwen3_vl_vision qwen4 "
     "qwen4_exp_vision qwen4_moe qwen4_moe_text qwen4_moe_vision qwen4_text qwen4_vision radio "
     "recurrent_gemma regnet rf_detr rf_detr_dinov2 rwkv sam sam2 sam2_hiera_det_model "
     "sam2_mask_decoder sam2_prompt_encoder sam2_video sam2_video_mask_decoder "
     "sam2_video_prompt_encoder sam2_vision_model sam3 sam3_detr_decoder sam3_detr_encoder "
     "sam3_geometry_encoder sam3_lite_text sam3_lite_text_detr_decoder "
     "sam3_lite_text_detr_encoder sam3_lite_text_geometry_encoder sam3_lite_text_mask_decoder "
     "sam3_lite_text_text_model sam3_mask_decoder sam3_tracker sam3_tracker_mask_decoder "
     "sam3_tracker_prompt_encoder sam3_tracker_video sam3_tracker_video_mask_decoder "
     "sam3_tracker_video_prompt_encoder sam3_video sam3_vision_model sam3_vit_model sam_hq "
     "sam_hq_mask_decoder sam_hq_prompt_encoder sam_hq_vision_model sam_mask_decoder "
     "sam_prompt_encoder sam_vision_model seamless_m4t seamless_m4t_v2 segformer seggpt "
     "shieldgemma2 siglip siglip2 siglip2_text_model siglip2_vision_model siglip_text_model "
     "siglip_vision_model slanet slanext slanext_vision smolvlm smolvlm_vision "
     "speech-encoder-decoder speech_to_text speecht5 squeezebert step3p5 step3p5_vision step3p7 "
     "superglue superpoint swiftformer swin swin2sr switch_transformers t5 t5_gemma_module "
     "t5gemma t5gemma2 t5gemma2_decoder t5gemma2_encoder t5gemma2_text textnet "
     "time_series_transformer timesfm2_5 timesformer timm_backbone timm_wrapper tipsv2_text_model "
     "trocr udop ultrabert ultravbert umt5 unispeech unispeech-sat univnet uvdoc uvdoc_backbone "
     "video_llama_3 video_llama_3_vision video_llava videoprism videoprism_text_model "
     "videoprism_vision_model vipllava vision-encoder-decoder vision-text-dual-encoder vit_mae "
     "vitdet vitmatte vitpose vitpose_backbone vits vjepa2 voxtral_realtime "
     "voxtral_realtime_encoder voxtral_realtime_text wav2vec2 wav2vec2-bert wav2vec2-conformer "
     "wavlm wavtokenizer wavtokenizer_encoder whisper xclip xclip_text_model xclip_vision_model "
     "xcodec xlstm zamba zoedepth"},
    {family_trait::loads_by_name, "model",
     "afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bamba beam bitnet "
     "blip_2_vision_model cohere cohere2 cohere2_moe cwm dab-detr deepseek_v2 deepseek_v3 "
     "deepseek_v32 deformable_detr diffllama doge dots1 ernie4_5 ernie4_5_moe eurobert exaone4 "
     "exaone_moe falcon_h1 flex_olmo flint gemma gemma2 gemma3_text gemma4_text "
     "gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm4v_moe glm4v_moe_text "
     "glm4v_moe_vision glm_moe_dsa gpt_oss granite granite_swa granitemoe granitemoe_swa "
     "granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax "
     "inkling_text internlm3 iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 lara_mini lfm2 "
     "lfm2_moe llama longcat_flash maskformer-swin mellum mimo_v2_flash minicpm3 minicpm5_moe "
     "minimax minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mistral4 mixtral "
     "muse_spark_text nemotron olmo olmo2 olmo3 olmo_hybrid olmoe openai_privacy_filter opt "
     "param2moe patchtsmixer patchtst persimmon phi phi3 phimoe pocket_tts qwen2 qwen2_moe qwen3 "
     "qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next rt_detr rt_detr_v2 sarvam_mla sarvam_moe "
     "seed_oss smollm3 solar_open stablelm starcoder2 table-transformer vaultgemma voxtral "
     "voxtral_encoder xglm youtu zamba2 zaya"},
    {family_trait::loads_by_name, "",
     "albert bert biogpt canine conditional_detr convbert convnext convnextv2 cpmant deberta deit "
     "detr distilbert dpt efficientloftr electra ernie esm esmc fnet focalnet funnel glpn "
     "gpt_neox_japanese hubert layoutlm layoutlmv3 levit lilt longformer luke lxmert markuplm "
     "mobilebert mobilevit mpnet mra nystromformer perceiver reformer rembert resnet roberta "
     "roc_bert roformer sew splinter swinv2 tapas videomae vilt visual_bert vit vivit yoso"},
    {family_trait::loads_by_name, "transformer",
     "bloom codegen ctrl dbrx flaubert gpt_neo gptj mpt xlm xlnet"},
    {family_trait::loads_by_name, "roberta",
     "camembert xlm-roberta xlm-roberta-xl xmod"},
    {family_trait::loads_by_name, "bert",
     "bert-generation big_bird megatron-bert"},
    {family_trait::loads_by_name, "backbone",
     "falcon_mamba nemotron_h"},
    {family_trait::loads_by_name, "blip",
     "blip-2 blip_2_qformer"},
    {family_trait::loads_by_name, "vit",
     "vit_msn yolos"},
    {family_trait::loads_by_name, "audio_spectrogram_transformer",
     "audio-spectrogram-transformer"},
    {family_trait::loads_by_name, "data2vec_text",
     "data2vec-text"},
    {family_trait::loads_by_name, "data2vec_vision",
     "data2vec-vision"},
    {family_trait::loads_by_name, "deberta",
     "deberta-v2"},
    {family_trait::loads_by_name, "decoder",
     "timesfm"},
    {family_trait::loads_by_name, "donut",
     "donut-swin"},
    {family_trait::loads_by_name, "resnet",
     "rt_detr_resnet"},
    {family_trait::loads_by_name, "roberta_prelayernorm",
     "roberta-prelayernorm"},
    {family_trait::loads_by_name, "sew_d",
     "sew-d"},
    {family_trait::never_loads, "",
     "depth_anything depth_pro dinov2 dinov2_with_registers eomt eomt_dinov3 gradium_phonon_tts "
     "hrm_text inkling_mm_model llama4 llama4_text molmo2 molmo2_text molmo3 molmo3_text "
     "nemo_speechlm ovis2_5 prompt_depth_anything qianfan_ocr tipsv2 tipsv2_dpt "
     "tipsv2_vision_model unlimited_ocr videomt"},
    {family_trait::keeps_dense, "*.block_sparse_moe.router.layer",
     "granitemoe granitemoehybrid granitemoeshared"},
    {family_trait::keeps_dense, "*.Wqkv",
     "jina_embeddings_v3 nomic_bert"},
    {family_trait::keeps_dense, "*.qkv_proj *.up_gate_proj",
     "gte"},
    {family_trait::keeps_dense, "*.attn.qkv",
     "radio"},
    {family_trait::keeps_dense, "*.linear_attn.in_proj",
     "lara_mini"},
    {family_trait::keeps_dense, "*.query_key_value",
     "param2moe sarvam_moe"},
    {family_trait::keeps_dense, "*.wqkv",
     "kimi_k25"},
    {family_trait::keeps_dense, "head embed",
     "deepseek_v4"},
    {family_trait::keeps_dense, "*.attention.wq *.attention.wk",
     "mistral_large4"},
    {family_trait::keeps_dense, "*.gate_proj *.up_proj",
     "minimax_m3_vl"},
    {family_trait::keeps_dense_by_name, "*.indexer.weights_proj",
     "axk2 deepseek_v32 glm_moe_dsa"},
    {family_trait::keeps_dense_by_name, "*qformer.*",
     "blip-2"},
    {family_trait::keeps_dense_by_name, "*.router.classifier",
     "longcat_flash"},
    {family_trait::keeps_dense_by_name, "*.dt_proj *.out_proj",
     "falcon_mamba"},
    {family_trait::keeps_dense_by_name, "*bbox_attention.*",
     "conditional_detr detr"},
    {family_trait::keeps_dense_by_name, "*.sa_*_proj *.ca_*_proj",
     "conditional_detr"},
    {family_trait::keeps_dense_by_name, "*bbox_predictor.* *bbox_embed.*",
     "dab-detr"},
    {family_trait::keeps_dense_by_name, "*.attention_weights *.sampling_offsets *.output_proj *.value_proj *reference_points "
     "*bbox_embed* *class_embed* *enc_score_head *enc_bbox_head*",
     "deformable_detr rt_detr rt_detr_v2"},
    {family_trait::keeps_dense_by_name, "*backbone.*",
     "conditional_detr dab-detr deformable_detr detr table-transformer"},
    {family_trait::joins_tensors, "",
     "bailing_hybrid glm5_next glm5_next_text kimi_linear minimax_m3_vl olmo_hybrid step3p7"},
    {family_trait::renames, "encoder.layer. layers. attention.query q_proj attention.key k_proj attention.value v_proj "
     "attention.output.dense attention.o_proj intermediate.dense mlp.fc1 output.dense mlp.fc2",
     "audio-spectrogram-transformer deit vit vit_msn vivit"},
    {family_trait::renames, "out_proj o_proj fc1 mlp.fc1 fc2 mlp.fc2",
     "conditional_detr deformable_detr detr rt_detr rt_detr_v2"},
    {family_trait::renames, "encoder.encoder. encoder.aifi.",
     "rt_detr rt_detr_v2"},
    {family_trait::renames, "shared_mlp shared_experts",
     "hy_v3"},
    {family_trait::renames, "f_a_proj forget_gate.f_a_proj f_b_proj forget_gate.f_b_proj block_sparse_moe mlp",
     "kimi_linear"},
    {family_trait::renames, "q_proj q_gate_proj",
     "minicpm5_moe"},
    {family_trait::renames, "W_down mlp.fc1 W_up mlp.fc2 self_attn.q_b_proj self_attn.q_gate_proj",
     "axk2"},
    {family_trait::renames, "attention.dense self_attn.o_proj attention. self_attn.",
     "param2moe sarvam_moe"},
    {family_trait::has_weight_buffers, "",
     "conditional_detr d_fine dab-detr deformable_detr deimv2 detr falcon_mamba mask2former "
     "maskformer nemotron3_5_transcribe_audio oneformer pp_doclayout_v2 pp_doclayout_v3 "
     "pp_doclayout_v4 rt_detr rt_detr_v2 table-transformer"},
    {family_trait::keeps_float32, "F16",
     "afmoe blip-2 gpt_oss longcat_flash mt5 pop2piano t5 udop umt5"},
    {family_trait::keeps_float32, "F16 BF16",
     "axk1 axk2 bailing_hybrid beam cohere_asr_v2 deepseek_v2 deepseek_v3 deepseek_v32 "
     "deepseek_v4 dots1 ergo ernie4_5_moe exaone_moe glm4_moe glm4_moe_lite glm4v_moe_text "
     "glm5_next_text glm_moe_dsa granite_speech5_encoder hy_v3 hy_v4 inkling_text kimi_linear "
     "kyutai_speech_to_text mimo_v2_flash minicpm5_moe mistral_large4_text muse_spark_text "
     "nemotron_h param2moe sarvam_mla sarvam_moe slanext solar_open voxtral"},
};
// clang-format on

}  // namespace SECATEUR_NAMESPACE::detail
